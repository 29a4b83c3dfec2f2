"""Filters the questions, has both sides of each argued, and evaluates the arguments."""

from collections import Counter
from dataclasses import dataclass

from checkengine_offline.data.splits import Split
from checkengine_offline.debate.arguments import Argument, write_arguments
from checkengine_offline.debate.evaluator import Evaluated, evaluate_arguments
from checkengine_offline.debate.filter import filter_questions
from checkengine_offline.debate.selection import Selection
from checkengine_offline.debate.shortage import require_classes, require_questions
from checkengine_offline.model.raters import Rater
from checkengine_offline.model.runner import ModelRunner
from checkengine_offline.results import Stage


@dataclass(frozen=True)
class Debate:
    selection: Selection
    written: list[Argument]
    evaluated: Evaluated
    num_unrated: int  # questions that the filter gave no usable rating, and kept
    stages: list[Stage]

    def kept(self, split: Split) -> list[Argument]:
        return [argument for argument in self.evaluated.kept if argument.example.split == split]


async def hold_debate(
    runner: ModelRunner, rater: Rater, selection: Selection, max_tokens: int
) -> Debate:
    questions, splits, rules = selection.taken, selection.splits, selection.rules
    stages, num_unrated = [selection.stage], 0
    if rules.cut_offs:
        questions, stage, num_unrated = await filter_questions(
            rater, runner.journal("filter"), questions, *rules.cut_offs
        )
        stages.append(stage)
        require_questions((splits[question.id] for question in questions), stage)

    written = await write_arguments(runner, questions, splits, max_tokens)
    arguments = [argument for argument in written if argument.text.strip()]
    empty = +Counter({"empty": len(written) - len(arguments)})
    stages.append(Stage(stage="Arguments", kept=len(arguments), unit="arguments", dropped=empty))
    require_classes((argument.example for argument in arguments), stages[-1])

    journal = runner.journal("evaluator")
    evaluated = await evaluate_arguments(rater, journal, arguments, rules.checks)
    require_classes((argument.example for argument in evaluated.kept), evaluated.stage)
    return Debate(selection, arguments, evaluated, num_unrated, [*stages, evaluated.stage])
