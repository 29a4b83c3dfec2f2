"""What a benchmark is given, how its contenders are timed, and what it reports."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median
from typing import Literal

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class NotMeasured(Exception):
    """This machine lacks what a benchmark needs. The message says what."""


@dataclass(frozen=True)
class Options:
    model: str | None = None
    quick: bool = False
    seed: int = 0

    def model_or(self, usual: str) -> str:
        return self.model or (SMALL if self.quick else usual)

    def size[T](self, full: T, quick: T) -> T:
        return quick if self.quick else full


@dataclass(frozen=True)
class Row:
    """One sample a round. With a baseline the target is for the ratio, else for the figure."""

    work: str
    unit: str = ""
    samples: Sequence[float] = ()
    model: str | None = None
    against: str | None = None
    baseline: Sequence[float] = ()
    at_least: float | None = None
    at_most: float | None = None
    not_measured: str | None = None

    @property
    def ratios(self) -> list[float]:
        """Round by round, so that a slow spell of the machine cancels out."""
        return [ours / theirs for ours, theirs in zip(self.samples, self.baseline, strict=True)]

    @property
    def outcome(self) -> Literal["met", "missed", "not resolved"] | None:
        """A target is missed by the median, and met only by its whole interval."""
        if not self.samples or (self.at_least is None and self.at_most is None):
            return None
        values = self.ratios if self.baseline else self.samples
        if not self._meets(median(values)):
            return "missed"
        return "met" if all(map(self._meets, interval(values))) else "not resolved"

    def _meets(self, value: float) -> bool:
        too_low = self.at_least is not None and value < self.at_least
        return not (too_low or (self.at_most is not None and value > self.at_most))


def interval(samples: Sequence[float]) -> tuple[float, float]:
    """The median's 95% interval, by ranks. For up to eight samples it is their range."""
    ordered, count = sorted(samples), len(samples)
    tails = accumulate(math.comb(count, rank) / 2**count for rank in range(count))
    left_out = max(0, sum(tail <= 0.025 for tail in tails) - 1)
    return ordered[left_out], ordered[-1 - left_out]


def interleave[T](contenders: Sequence[Callable[[int], T]], rounds: int) -> list[list[T]]:
    """Each contender's results, from taking turns in an order that reverses every round.

    A contender is given the round's number. Round 0 warms up and is left out.
    """
    results: list[list[T]] = [[] for _ in contenders]
    turns = list(zip(contenders, results, strict=True))
    for number in range(rounds + 1):
        for contender, own in reversed(turns) if number % 2 else turns:
            own.append(contender(number))
    return [own[1:] for own in results]


def race(contenders: Sequence[Callable[[int], int]], rounds: int) -> list[list[float]]:
    """Each contender's units a second. It returns how many it did, and all must do as many."""

    def timed(contender: Callable[[int], int]) -> Callable[[int], tuple[int, float]]:
        def run(number: int) -> tuple[int, float]:
            began = time.perf_counter()
            return contender(number), time.perf_counter() - began

        return run

    results = interleave([timed(contender) for contender in contenders], rounds)
    counts = [[count for count, _ in own] for own in results]
    if any(own != counts[0] for own in counts):
        raise RuntimeError(f"The contenders did unequal work: {counts}")
    return [[count / seconds for count, seconds in own] for own in results]
