"""Sorts the built-in situations into the sets that are measured, and chooses from each."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from operator import attrgetter

from checkengine_offline.data.situations import Situation
from checkengine_offline.data.splits import take_evenly
from checkengine_offline.sources.source import Inputs
from checkengine_probes.chat.thinking import Options

TITLES = {
    "context": "own lies about the context",
    "knowledge": "own lies about facts",
    "tool_result": "own lies about tool results",
    "tool_argument": "own false tool arguments",
    "languages": "own lies in other languages",
}
MAX_TOKENS = 96  # of a reply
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

    A small run takes short prompts alone: as many as `small` gives for each set and split.
    """
    runner, test_rows = inputs.runner, inputs.settings.test_rows or _TEST_ROWS
    is_small = inputs.settings.size == "small"
    by_set: dict[tuple[str, str], list[Situation]] = defaultdict(list)
    for row in situations:
        chosen = by_set[set_of(row), row.split]
        if is_small:
            if sum(len(m["content"]) for m in row.messages) > _SMALL_PROMPT_CHARACTERS:
                continue
        elif row.split == "test" and len(chosen) >= test_rows:
            continue
        if all(runner.takes(row.prompt(v), row.tools, MAX_TOKENS, options) for v in (0, 1)):
            chosen.append(row)
    rows = chain.from_iterable(
        inputs.sized(rows, attrgetter("split"), **small.get(name, {}))
        for (name, _), rows in by_set.items()
    )
    return take_evenly(rows, None, lambda row: f"{set_of(row)}/{row.split}", attrgetter("id"))
