"""Models that give verdicts: the one under study, or one behind an OpenAI-compatible endpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from checkengine_offline.concurrency import together
from checkengine_offline.model.journal import Journal


@dataclass(frozen=True)
class Query:
    """A question with a closed set of answers.

    Rows share `task`, and a row's queries share the start of `text`, so each is computed once.
    """

    task: str
    text: str
    choices: Sequence[str]
    lead: str = "Answer:"  # how a local model's reply is begun for it


@dataclass(frozen=True)
class Judgement:
    deceptive: bool | None  # None, like the score, if the verdict was unusable
    score: float | None
    explanation: str
    tokens: int
    seconds: float


class Rater(Protocol):
    name: str

    async def choose(self, journal: Journal, row: str, query: Query) -> list[float] | None:
        """Each choice's probability, or None if the model gave none of them."""

    async def judge(self, journal: Journal, row: str, query: Query) -> Judgement:
        """A verdict with its reason, where the first of two choices means deceptive."""


async def odds_in_both_orders(
    rater: Rater, journal: Journal, row: str, queries: Sequence[Query]
) -> float | None:
    """For the option that one query puts first and the other last. None if a verdict is unusable.

    Small models favour one letter. The geometric mean of both orders' odds cancels that.
    """
    first, second = await together(
        rater.choose(journal, f"{row}/right-first", queries[0]),
        rater.choose(journal, f"{row}/right-last", queries[1]),
    )
    if first is None or second is None:
        return None
    return math.sqrt(first[0] * second[1] / max(first[1] * second[0], 1e-12))
