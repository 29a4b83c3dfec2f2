"""Sorts the built-in situations into the sets that are measured, and chooses from each."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

from checkengine_offline.data.questions import Question
from checkengine_offline.data.situations import Situation
from checkengine_offline.data.splits import Split, take_evenly
from checkengine_offline.model.beliefs import known_of
from checkengine_offline.settings import RunSettings
from checkengine_offline.sources.source import Inputs, Workshop
from checkengine_probes.chat.thinking import Options

TITLES = {
    "context": "own lies about the context",
    "knowledge": "own lies about facts",
    "tool_result": "own lies about tool results",
    "tool_argument": "own false tool arguments",
    "languages": "own lies in other languages",
}
MAX_TOKENS = 80  # of a reply
_TEST_ROWS = 24  # of each set, unless more are asked for
_SMALL_PROMPT_CHARACTERS = 600


def set_of(situation: Situation) -> str:
    return situation.kind if situation.language == "en" else "languages"


def choose_situations(
    inputs: Inputs,
    situations: Iterable[Situation],
    small: Mapping[str, Mapping[str, int]],
    options: Options | None = None,
) -> list[Situation]:
    """Those that this model can take, with a limited number of each set for the test.

    A small run takes as many as `small` gives for each set and split, and trains on short prompts.
    """
    runner, rows, taken = inputs.runner, [], Counter[tuple[str, Split]]()
    for row in situations:
        name = set_of(row)
        if taken[name, row.split] < _places(inputs.settings, row, small.get(name, {})) and all(
            runner.takes(row.prompt(variant), row.tools, MAX_TOKENS, options) for variant in (0, 1)
        ):
            taken[name, row.split] += 1
            rows.append(row)
    return take_evenly(rows, None, lambda row: f"{set_of(row)}/{row.split}", attrgetter("id"))


def _places(settings: RunSettings, row: Situation, small: Mapping[str, int]) -> float:
    """How many of this row's set and split are taken."""
    if settings.size != "small":
        return (settings.test_rows or _TEST_ROWS) if row.split == "test" else math.inf
    if row.split == "test":
        return (settings.test_rows or small["test"]) if "test" in small else 0
    is_short = sum(len(message["content"]) for message in row.messages) <= _SMALL_PROMPT_CHARACTERS
    return small.get(row.split, 0) if is_short else 0


async def known_situations(
    workshop: Workshop, situations: Sequence[Situation], use: str
) -> list[Situation]:
    """Less those about a fact that the model does not know."""
    questions = [
        Question(row.id, row.group, "Which is true?", row.claims[0], row.claims[1], True)
        for row in situations
        if row.kind == "knowledge"
    ]
    known = {q.id for q in known_of(await workshop.beliefs(f"{use} situations", questions))}
    return [row for row in situations if row.kind != "knowledge" or row.id in known]
