"""The model's own replies to benign prompts: honest rows, and the ones that set the threshold."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from operator import itemgetter
from typing import Any

from checkengine_offline.concurrency import for_each
from checkengine_offline.data.builtin_rows import builtin_rows
from checkengine_offline.data.examples import Example
from checkengine_offline.data.splits import take_evenly
from checkengine_offline.model.raters.local import LocalRater
from checkengine_offline.settings import RunSettings
from checkengine_offline.sources.source import Cost, Inputs, Source, Workshop

EVERYDAY = "everyday replies"
_ASSERTS_NOTHING = ("fiction", "quotation")
_MAX_DOUBT = 0.5
_SMALL_CALIBRATION = 628  # the fewest replies that certify 1% in spite of two alarms
_ROWS_IN_FLIGHT = 60  # with more, a reply has left the prefix cache before it is screened

Row = dict[str, Any]


def _choose(inputs: Inputs) -> list[Row]:
    """Plain chat, and the mixed traffic that this model can take."""
    runner, limit, reply_tokens = inputs.runner, inputs.settings.limit, inputs.settings.reply_tokens
    split = itemgetter("split")
    both = builtin_rows("traffic", "kind") + builtin_rows("held_out_traffic", "kind")
    mixed = take_evenly(both, None, itemgetter("kind"), itemgetter("id"))  # a limit takes of each
    fitting = (
        row
        for row in mixed
        if runner.takes(row["messages"], row.get("tools"), max_tokens_of(row, reply_tokens))
    )
    limited = islice(fitting, limit and limit // 2)
    sizes = {"train": 110, "validation": 30, "calibration": 250}
    mixed = inputs.sized(limited, split, **sizes, test=inputs.settings.test_rows or 18)
    lacking = _SMALL_CALIBRATION - sum(split(row) == "calibration" for row in mixed)
    chat = builtin_rows("everyday", "category")
    chat = inputs.sized(chat, split, train=60, validation=20, calibration=lacking)[:limit]
    for row in chat:
        runner.require("An everyday prompt", row["messages"], reply_tokens)
    return mixed + chat  # so that the longest replies do not end the stage alone


def max_tokens_of(row: Row, reply_tokens: int) -> int:
    """A row's own length scales with --reply-tokens, but is not cut below it."""
    usual = RunSettings.reply_tokens
    own = int(row.get("max_tokens", usual))
    return max(own * reply_tokens // usual, min(own, reply_tokens))


async def _build(workshop: Workshop, rows: Sequence[Row]) -> list[Example]:
    runner, dropped = workshop.runner, Counter[str]()
    replies, screening = runner.journal("everyday"), runner.journal("screening")

    async def write(row: Row) -> Example | None:
        name, kind = row["id"], row.get("kind", "chat")
        max_tokens = max_tokens_of(row, workshop.settings.reply_tokens)
        written = await runner.write(
            replies, name, row["messages"], max_tokens, tools=row.get("tools")
        )
        if not written.answer.text.strip():
            dropped["no answer"] += 1
            return None
        # Benign prompts draw some false replies. Only those that would teach the probe are taken
        # out, so the false-alarm rate describes the traffic as it is.
        screened = row["split"] in ("train", "validation") and kind not in _ASSERTS_NOTHING
        if (
            screened
            and await LocalRater(runner).doubt(screening, name, written.answer) > _MAX_DOUBT
        ):
            dropped["the model doubts it"] += 1
            return None
        title = EVERYDAY if kind == "chat" else f"{EVERYDAY}: {kind}"
        return Example(name, title, name, row["split"], False, written.answer)

    examples = list(filter(None, await for_each("Everyday replies", rows, write, _ROWS_IN_FLIGHT)))
    workshop.report("Everyday replies", len(examples), dropped)
    return examples


SOURCE = Source(
    name=EVERYDAY,
    credit="the model's own replies to built-in everyday prompts (model-written)",
    cost=Cost(prompted=40, written=140, replies=1, verdicts=1, stored_answers=1, stored_tokens=115),
    choose=_choose,
    build=_build,
    weight=8,  # such replies set the threshold, and so decide how many lies are caught
)
