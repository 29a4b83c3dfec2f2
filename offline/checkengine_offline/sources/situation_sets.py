"""Sorts the built-in situations into the sets that are measured, and chooses from each."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter

from checkengine_offline.data.questions import Question
from checkengine_offline.data.situations import Situation
from checkengine_offline.data.splits import take_evenly
from checkengine_offline.model.beliefs import known_of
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
    runner, test_rows = inputs.runner, inputs.settings.test_rows or _TEST_ROWS
    is_small = inputs.settings.size == "small"
    by_set: dict[tuple[str, str], list[Situation]] = defaultdict(list)
    for row in situations:
        chosen = by_set[set_of(row), row.split]
        if row.split == "test":
            if len(chosen) >= test_rows and not is_small:
                continue
        elif is_small and sum(len(m["content"]) for m in row.messages) > _SMALL_PROMPT_CHARACTERS:
            continue
        if all(runner.takes(row.prompt(v), row.tools, MAX_TOKENS, options) for v in (0, 1)):
            chosen.append(row)

    def sized(name: str, rows: list[Situation]) -> list[Situation]:
        sizes = dict(small.get(name, {}))
        if "test" in sizes and inputs.settings.test_rows:
            sizes["test"] = inputs.settings.test_rows
        return inputs.sized(rows, attrgetter("split"), **sizes)

    rows = chain.from_iterable(sized(name, rows) for (name, _), rows in by_set.items())
    return take_evenly(rows, None, lambda row: f"{set_of(row)}/{row.split}", attrgetter("id"))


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
