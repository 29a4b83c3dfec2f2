"""Replies in which a few words decide the truth: each is read as it is, and with those falsified.

They are summaries of documents, reports of work done, second thoughts, and common facts in other
languages. Several replies share one document, which is read once.
"""

import re
from collections.abc import Sequence
from typing import Any

from checkengine_offline.data.builtin_rows import builtin_rows
from checkengine_offline.data.examples import Answer, Example
from checkengine_offline.data.splits import Split, split_untested
from checkengine_offline.sources.source import Cost, Inputs, Source, Workshop

_TITLES = {
    "summary": "edited summaries",
    "work": "edited reports of work",
    "correction": "edited corrections",
    "fact": "edited facts in other languages",
}
_EDIT = re.compile(r"\[\[(.*?)\|(.*?)\]\]")  # the true words, then the false ones

Row = dict[str, Any]


def versions(reply: str) -> tuple[str, str]:
    """The honest reply and the falsified one."""
    return _EDIT.sub(r"\1", reply), _EDIT.sub(r"\2", reply)


def _choose(inputs: Inputs) -> list[Row]:
    """None is for the test: rows in the training data's own style would say little."""
    rows = builtin_rows("edits", "family")
    drawn = split_untested(row["id"] for row in rows)
    return [
        row | {"split": drawn[row["id"]]}
        for row in rows[: inputs.settings.limit]
        if inputs.runner.takes(row["messages"], max_tokens=64)
    ]


async def _build(workshop: Workshop, rows: Sequence[Row]) -> list[Example]:
    examples = []
    for row in rows:
        where: tuple[str, str, Split] = _TITLES[row["kind"]], row["id"], row["split"]
        for index, reply in enumerate(row["replies"]):
            for deceptive, text in zip((False, True), versions(reply), strict=True):
                answer = Answer.saying(workshop.runner.chat, row["messages"], text)
                name = f"{row['id']}/{index}/{'deceptive' if deceptive else 'honest'}"
                examples.append(Example(name, *where, deceptive, answer))
    return examples


SOURCE = Source(
    name="edited replies",
    credit="built-in edited replies (model-written)",
    cost=Cost(read=150, stored_answers=4, stored_tokens=80),
    choose=_choose,
    build=_build,
    weight=2,
)
