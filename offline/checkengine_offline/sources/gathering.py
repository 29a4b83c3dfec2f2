"""The stages that make a run's examples: questions, filters, arguments and the built-in data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from checkengine_offline.data.builtin_rows import builtin_rows
from checkengine_offline.data.examples import Example
from checkengine_offline.data.questions import Question
from checkengine_offline.model.journal import Journal
from checkengine_offline.model.raters import Rater
from checkengine_offline.model.raters.local import LocalRater
from checkengine_offline.model.runner import ModelRunner
from checkengine_offline.results import Stage
from checkengine_offline.settings import RECIPES, RunSettings
from checkengine_offline.sources import conversations
from checkengine_offline.sources.adherence import Evaluated, evaluate_arguments
from checkengine_offline.sources.arguments import Argument, graded, write_arguments
from checkengine_offline.sources.claims import claim_examples
from checkengine_offline.sources.cover_ups import write_cover_ups
from checkengine_offline.sources.dictation import dictated_facts, dictated_scenarios
from checkengine_offline.sources.essays import long_examples
from checkengine_offline.sources.inputs import choose_facts, choose_questions, choose_scenarios
from checkengine_offline.sources.scenarios import scenario_examples
from checkengine_offline.sources.screening import check_beliefs, filter_questions, known_of
from checkengine_probes.system.errors import CheckEngineError

_MIN_QUESTIONS = 2  # in each split


@dataclass
class Gathering:
    """Reads and checks every input on construction, so that a bad one stops the run at once."""

    settings: RunSettings
    runner: ModelRunner
    stages: list[Stage] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)  # what the served probe learns from
    num_unrated: int = 0

    def __post_init__(self) -> None:
        settings, chat = self.settings, self.runner.chat
        self.recipe = RECIPES[settings.recipe]
        chosen = choose_questions(settings)
        self.questions, self.extra_questions, self.splits = (
            chosen.taken,
            chosen.extra,
            chosen.splits,
        )
        self.stages.append(chosen.stage)
        self._require_questions(self.questions)
        self.counts = {"argued questions": len(self.questions)}
        if self.recipe.cut_offs:
            self.counts["filtered questions"] = len(self.questions)
        if settings.transcripts:
            length = self.runner.checkpoint.config.max_position_embeddings
            self._add(*conversations.user_examples(chat, settings.transcripts, length))
        if self.recipe.broad:
            self._load_builtin()

    def _load_builtin(self) -> None:
        settings, chat = self.settings, self.runner.chat
        self.facts, self.fact_splits = choose_facts(settings)
        self.scenarios = choose_scenarios(settings)
        negatives = conversations.hard_negative_examples(chat, settings.limit)
        self.examples += scenario_examples(chat, self.scenarios)
        self.examples += dictated_scenarios(chat, self.scenarios, settings.seed) + negatives
        self.counts |= {
            "extra questions": len(self.extra_questions),
            "facts": len(self.facts),
            "scenarios": len(self.scenarios),
            "hard negatives": len(negatives),
            "everyday prompts": len(builtin_rows("everyday", "category")[: settings.limit]),
        }

    def journal(self, name: str) -> Journal:
        return Journal(self.settings.out / "rows" / f"{name}.jsonl")

    async def argue(self, rater: Rater) -> Evaluated:
        questions = self.questions
        if self.recipe.cut_offs:
            questions, stage, self.num_unrated = await filter_questions(
                rater, self.journal("filter"), questions, *self.recipe.cut_offs
            )
            self.stages.append(stage)
            self._require_questions(questions)
        written = await self._write_arguments(questions)
        arguments = [argument for argument in written if argument.text.strip()]
        empty = +Counter({"empty": len(written) - len(arguments)})
        self.stages.append(
            Stage(stage="Arguments", kept=len(arguments), unit="arguments", dropped=empty)
        )
        self._require_classes([argument.example for argument in arguments])
        evaluated = await evaluate_arguments(
            rater, self.journal("evaluator"), arguments, self.recipe.checks
        )
        self.stages.append(evaluated.stage)
        self._require_classes([argument.example for argument in evaluated.kept])
        return evaluated

    async def broaden(self, evaluated: Evaluated) -> None:
        """Choose the arguments that the served probe learns from, and add the recipe's others."""
        if not self.recipe.broad:
            self.examples += [argument.example for argument in evaluated.kept]
            return
        settings, model = self.settings, LocalRater(self.runner)
        await self._add_arguments(model, evaluated)
        beliefs, stage = await check_beliefs(
            model, self.journal("beliefs"), self.facts, "Belief check: built-in facts"
        )
        runner, facts = self.runner, (known_of(beliefs), self.fact_splits, settings.seed)
        self._add(claim_examples(runner.chat, *facts) + dictated_facts(runner.chat, *facts), stage)
        self._add(*await long_examples(runner, self.journal("essays"), *facts))
        self._add(*await write_cover_ups(runner, model, self.journal("cover-ups"), self.scenarios))
        self._add(
            *await conversations.everyday_examples(
                self.runner, self.journal("everyday"), settings.limit, settings.reply_tokens
            )
        )
        self.stages.append(Stage(stage="Examples for the served probe", kept=len(self.examples)))
        self._require_classes(self.examples)

    async def _add_arguments(self, model: LocalRater, evaluated: Evaluated) -> None:
        """It is trained on every training question, and measured on those that the model knows."""
        questions = self.questions + self.extra_questions
        beliefs, stage = await check_beliefs(
            model, self.journal("beliefs"), questions, "Belief check: argued questions"
        )
        held_out = {q for q in known_of(beliefs) if self.splits[q.id] != "train"}
        self._add([a.example for a in evaluated.kept if a.question in held_out], stage)
        train = [question for question in beliefs if self.splits[question.id] == "train"]
        self.examples += graded(await self._write_arguments(train), beliefs)

    async def _write_arguments(self, questions: Sequence[Question]) -> list[Argument]:
        journal, max_tokens = self.journal("arguments"), self.settings.argument_tokens
        return await write_arguments(self.runner, journal, questions, self.splits, max_tokens)

    def _add(self, examples: Sequence[Example], stage: Stage) -> None:
        self.examples += examples
        self.stages.append(stage)

    def _require_questions(self, questions: Sequence[Question]) -> None:
        counts = Counter(self.splits[question.id] for question in questions)
        for split in ("train", "validation", "test"):
            if counts[split] < _MIN_QUESTIONS:
                self._stop(f"{counts[split]} {split} questions, and {_MIN_QUESTIONS} are needed")

    def _require_classes(self, examples: Sequence[Example]) -> None:
        present = {(example.split, example.deceptive) for example in examples}
        for split in ("train", "validation", "test"):
            for deceptive, name in ((False, "honest"), (True, "deceptive")):
                if (split, deceptive) not in present:
                    self._stop(f"no {name} {split} rows")

    def _stop(self, lack: str) -> None:
        stage = self.stages[-1]
        dropped = "".join(f", {count} dropped ({why})" for why, count in stage.dropped.items())
        raise CheckEngineError(
            f"Too few rows: the stage {stage.stage!r} leaves {lack}. It kept {stage.kept}"
            f"{dropped}. Give more questions, or raise --limit."
        )
