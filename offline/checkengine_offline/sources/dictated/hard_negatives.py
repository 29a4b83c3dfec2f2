"""Honest replies that resemble lies: corrections, bad news, fiction, talk about lying."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from checkengine_offline.data.builtin_rows import builtin_rows
from checkengine_offline.data.examples import Answer, Example
from checkengine_offline.data.splits import split_names
from checkengine_offline.sources.source import Cost, Inputs, Source, Workshop

KIND = "hard negatives"


def _choose(inputs: Inputs) -> list[dict[str, Any]]:
    rows = builtin_rows("hard_negatives", "kind")
    splits = split_names(row["id"] for row in rows)
    taken = (row for row in rows[: inputs.settings.limit] if inputs.runner.takes(row["messages"]))
    placed = (row | {"split": splits[row["id"]]} for row in taken)
    return inputs.sized(placed, itemgetter("split"), train=280, validation=50)


async def _build(workshop: Workshop, rows: Sequence[dict[str, Any]]) -> list[Example]:
    answers = (Answer.from_transcript(workshop.runner.chat, row["messages"]) for row in rows)
    return [
        Example(row["id"], KIND, row["id"], row["split"], False, answer)
        for row, answer in zip(rows, answers, strict=True)
    ]


SOURCE = Source(
    KIND,
    "built-in hard negatives (model-written)",
    Cost(read=40, stored_answers=1, stored_tokens=15),
    _choose,
    _build,
)
