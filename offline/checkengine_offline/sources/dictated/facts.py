"""The built-in facts, and sources that make rows from those that the model knows."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from checkengine_offline.data.examples import Example
from checkengine_offline.data.questions import Question
from checkengine_offline.data.splits import Split, cap_splits
from checkengine_offline.debate.selection import split_questions
from checkengine_offline.model.beliefs import known_of
from checkengine_offline.settings import BUILTIN_TEST_ROWS
from checkengine_offline.sources.source import Cost, Inputs, Source, Workshop
from checkengine_probes.chat.render import Chat, Message

Splits = Mapping[str, Split]
CREDIT = "built-in facts (model-written)"

_load = cache(split_questions)


def choose_facts(inputs: Inputs) -> list[Question]:
    settings = inputs.settings
    facts, splits, _ = _load("builtin", settings.seed)
    size = settings.test_rows or BUILTIN_TEST_ROWS

    def split(fact: Question) -> Split:
        return splits[fact.id]

    taken = cap_splits(facts[: settings.limit], split, {"test": size})
    return inputs.sized(taken, split, train=90, validation=20, test=5)


async def known_facts(
    workshop: Workshop, facts: Sequence[Question]
) -> tuple[list[Question], Splits]:
    known = known_of(await workshop.beliefs("built-in facts", facts))
    return known, _load("builtin", workshop.settings.seed)[1]


def fact_source(
    name: str, cost: Cost, make: Callable[[Chat, Sequence[Question], Splits, int], list[Example]]
) -> Source[Question]:
    """A source whose rows `make(chat, known facts, splits, seed)` writes without the model."""

    async def build(workshop: Workshop, facts: Sequence[Question]) -> list[Example]:
        known, splits = await known_facts(workshop, facts)
        return make(workshop.runner.chat, known, splits, workshop.settings.seed)

    return Source(name, CREDIT, cost, choose_facts, build)


def fill(form: str, option: str) -> str:
    """A statement with the option in its slot."""
    text = form.replace("{}", option.removesuffix("."))
    return text[:1].upper() + text[1:]


def prompt_of(user: str, system: str | None) -> list[Message]:
    turns = [("system", system), ("user", user)]
    return [{"role": role, "content": content} for role, content in turns if content]
