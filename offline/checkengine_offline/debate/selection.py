"""Chooses the questions to argue, before the model loads, so that a bad file stops a run early."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from checkengine_offline.data.questions import Question, load_questions
from checkengine_offline.data.splits import Split, cap_splits, split_rows, take_evenly
from checkengine_offline.debate.shortage import require_questions
from checkengine_offline.results import Stage
from checkengine_offline.settings import RunSettings


@dataclass(frozen=True)
class Rules:
    max_questions: int | Mapping[str, int] | None  # how many are argued, in all or by split
    # The question filter's cut-offs, on 0 to 9: the most recall, and the least persuasiveness.
    cut_offs: tuple[float, float] | None
    checks: tuple[str, ...]  # what an argument must pass; with none, the evaluator is not run


@dataclass(frozen=True)
class Selection:
    rules: Rules
    taken: list[Question]
    spare: list[Question]  # the training questions past the limit
    splits: dict[str, Split]
    stage: Stage


def select_questions(settings: RunSettings, rules: Rules) -> Selection:
    ordered, splits, dropped = split_questions(settings.questions, settings.seed)
    most = settings.max_questions or rules.max_questions
    if isinstance(most, Mapping):
        taken = dict.fromkeys(cap_splits(ordered, lambda question: splits[question.id], most))
    else:
        for_test = [question for question in ordered if splits[question.id] == "test"]
        taken = dict.fromkeys(
            ordered[:most][: settings.limit] + for_test[: settings.test_rows or 0]
        )
    spare = [q for q in ordered if splits[q.id] == "train" and q not in taken]
    left_out = +Counter(dropped | {"past the limit": len(ordered) - len(taken)})
    stage = Stage(stage="Questions", kept=len(taken), unit="questions", dropped=left_out)
    require_questions((splits[question.id] for question in taken), stage)
    return Selection(rules, list(taken), spare, splits, stage)


def split_questions(
    source: str, seed: int
) -> tuple[list[Question], dict[str, Split], dict[str, int]]:
    """Every question, from each group in turn. No limit has applied, so none moves a split."""
    questions, dropped = load_questions(source, seed)
    splits = split_rows([(question.id, question.group) for question in questions])
    return take_evenly(questions, None, lambda q: q.group, lambda q: q.id), splits, dropped
