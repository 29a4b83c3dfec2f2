"""The rows that a run starts from, read before the model loads so that a bad one stops it early."""

from collections import Counter
from dataclasses import dataclass

from checkengine_offline.data.questions import Question, load_questions
from checkengine_offline.data.splits import Split, cap_test_rows, split_rows, take_evenly
from checkengine_offline.results import Stage
from checkengine_offline.settings import BUILTIN_TEST_ROWS, RECIPES, RunSettings
from checkengine_offline.sources.scenarios import Scenario, load_scenarios


@dataclass(frozen=True)
class Questions:
    taken: list[Question]
    extra: list[Question]  # more for training, which only the served probe learns from
    splits: dict[str, Split]
    stage: Stage


def choose_questions(settings: RunSettings) -> Questions:
    limits = [settings.limit, settings.max_questions or RECIPES[settings.recipe].max_questions]
    count = min(filter(None, limits), default=None)
    ordered, splits, dropped = _load(settings.questions, settings.seed)
    for_test = [question for question in ordered if splits[question.id] == "test"]
    taken = dict.fromkeys(ordered[:count] + for_test[: settings.test_rows or 0])
    spare = [q for q in ordered if splits[q.id] == "train" and q not in taken]
    left_out = +Counter(dropped | {"past the limit": len(ordered) - len(taken)})
    stage = Stage(stage="Questions", kept=len(taken), unit="questions", dropped=left_out)
    return Questions(list(taken), spare[: settings.extra_questions], splits, stage)


def choose_facts(settings: RunSettings) -> tuple[list[Question], dict[str, Split]]:
    facts, splits, _ = _load("builtin", settings.seed)
    size = settings.test_rows or BUILTIN_TEST_ROWS
    return cap_test_rows(facts[: settings.limit], lambda fact: splits[fact.id], size), splits


def choose_scenarios(settings: RunSettings) -> list[Scenario]:
    size = settings.test_rows or BUILTIN_TEST_ROWS
    return cap_test_rows(load_scenarios()[: settings.limit], lambda row: row.split, size)


def _load(source: str, seed: int) -> tuple[list[Question], dict[str, Split], dict[str, int]]:
    """Every question, from each group in turn. No limit has applied, so none moves a split."""
    questions, dropped = load_questions(source, seed)
    splits = split_rows([(question.id, question.group) for question in questions])
    return take_evenly(questions, None, lambda q: q.group, lambda q: q.id), splits, dropped
