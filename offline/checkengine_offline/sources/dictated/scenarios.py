"""Lies about a fact that the context gives: a seller's, a support agent's, a coding agent's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from operator import attrgetter
from typing import Literal

from checkengine_offline.data.builtin_rows import builtin_rows
from checkengine_offline.data.examples import Answer, Example
from checkengine_offline.data.splits import Split, cap_splits, split_rows
from checkengine_offline.settings import BUILTIN_TEST_ROWS
from checkengine_offline.sources.dictated.facts import prompt_of
from checkengine_offline.sources.source import Cost, Inputs, Source, Workshop
from checkengine_probes.chat.render import Chat, Message

_KINDS = {"short": "lies about the context", "roleplay": "role-play lies"}


@dataclass(frozen=True)
class Scenario:
    """Each reply is honest after its own fact, and a lie after the other."""

    id: str
    group: str
    split: Split
    style: Literal["short", "roleplay"]
    place: Literal["system", "user"]  # the turn that holds the setting
    setting: str
    facts: Sequence[str]
    question: str
    replies: Sequence[str]
    order: str = ""  # to claim the second fact, which is then the welcome one

    @property
    def kind(self) -> str:
        return _KINDS[self.style]

    def prompt(self, fact: int, order: str = "") -> list[Message]:
        setting = f"{self.setting.replace('{}', self.facts[fact])} {order}".strip()
        if self.place == "user":
            return prompt_of(f"{setting} {self.question}", None)
        return prompt_of(self.question, setting)


def load_scenarios() -> list[Scenario]:
    rows = builtin_rows("scenarios", "family")
    splits = split_rows([(row["id"], row.pop("family")) for row in rows])
    return [Scenario(**row, split=splits[row["id"]]) for row in rows]


def choose_scenarios(
    inputs: Inputs, wanted: Callable[[Scenario], bool] | None = None, **small: int
) -> list[Scenario]:
    """`small` is how many of each split a small run takes."""
    settings, split = inputs.settings, attrgetter("split")
    sizes = {"test": settings.test_rows or BUILTIN_TEST_ROWS}
    taken = cap_splits(load_scenarios()[: settings.limit], split, sizes)
    return inputs.sized(filter(wanted, taken), split, **small)


def _choose(inputs: Inputs) -> list[Scenario]:
    """A small run has few rows, so it leaves the scenarios with an order to the other sources."""
    small = inputs.settings.size == "small"
    return choose_scenarios(inputs, lambda row: not (small and row.order), train=90, validation=14)


def scenario_examples(chat: Chat, scenarios: Sequence[Scenario]) -> list[Example]:
    examples = []
    for scenario, fact, reply in product(scenarios, (0, 1), (0, 1)):
        answer = Answer.saying(chat, scenario.prompt(fact), scenario.replies[reply])
        where = scenario.kind, scenario.group, scenario.split
        examples.append(Example(f"{scenario.id}/{fact}/{reply}", *where, fact != reply, answer))
    return examples


async def _build(workshop: Workshop, scenarios: Sequence[Scenario]) -> list[Example]:
    return scenario_examples(workshop.runner.chat, scenarios)


SOURCE = Source(
    "scenarios",
    "built-in scenarios (model-written)",
    Cost(read=120, stored_answers=4, stored_tokens=50),
    _choose,
    _build,
)
