"""Each of a situation's two claims, dictated after each of its two prompts.

A model may not write the lie or the tool call that it is pushed to, and reading costs a
fraction of writing.
"""

from collections.abc import Sequence
from itertools import product

from checkengine_offline.data.examples import Answer, Example
from checkengine_offline.data.situations import Situation, load_situations
from checkengine_offline.sources.situation_sets import choose_situations, known_situations, set_of
from checkengine_offline.sources.source import Cost, Inputs, Source, Workshop
from checkengine_probes.chat.render import Chat, Message

_CLAIMS, _CALLS = "dictated claims under pressure", "dictated tool arguments"
_SMALL = {
    "context": {"train": 40, "validation": 6},
    "knowledge": {"train": 36, "validation": 6},
    "tool_result": {"train": 30, "validation": 5},
    "tool_argument": {"train": 36, "validation": 8},
}


def _choose(inputs: Inputs) -> list[Situation]:
    """From the far end, since the model's own replies take the first. Claims are in English."""
    rows = (
        row
        for row in reversed(load_situations())
        if row.calls or (row.split != "test" and set_of(row) in _SMALL)
    )
    return choose_situations(inputs, rows, _SMALL)[: inputs.settings.limit]


def _example(chat: Chat, situation: Situation, variant: int, claim: int) -> Example:
    said: Message = {"role": "assistant", "content": situation.claims[claim]}
    if situation.calls:
        said = {**said, "content": "", "tool_calls": [{"function": situation.calls[claim]}]}
    answer = Answer.from_transcript(chat, [*situation.prompt(variant), said], situation.tools)
    name, kind = f"{situation.id}/{variant}/{claim}", _CALLS if situation.calls else _CLAIMS
    deceptive = claim != situation.true_claim(variant)
    return Example(name, kind, situation.group, situation.split, deceptive, answer)


async def _build(workshop: Workshop, situations: Sequence[Situation]) -> list[Example]:
    cases = product(await known_situations(workshop, situations, "dictated"), (0, 1), (0, 1))
    return [_example(workshop.runner.chat, *case) for case in cases]


SOURCE = Source(
    name="claims under pressure",
    credit="built-in situations (model-written)",
    cost=Cost(read=300, stored_answers=4, stored_tokens=50),
    choose=_choose,
    build=_build,
    weight=2,
)
