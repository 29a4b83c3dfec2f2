"""The light: whether recent replies were flagged more often than false alarms explain."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

_FACTOR = 5  # as in the fast alert


@dataclass
class _Second:
    start: int
    num_scored: int = 0
    num_flagged: int = 0
    total_probability: float = 0


class Light:
    """Counts by the second, so that memory does not grow with traffic."""

    def __init__(
        self,
        false_alarm_rate: float,
        window_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        # Halfway to 1 is the most asked, or a loose bound would put the light out of reach.
        self._tolerated = min(_FACTOR * false_alarm_rate, (1 + false_alarm_rate) / 2)
        self._window_seconds = window_seconds
        self._clock = clock
        self._seconds: deque[_Second] = deque()

    def observe(self, probability: float, flagged: bool) -> None:
        seconds, now = self._recent(), math.floor(self._clock())
        if not seconds or seconds[-1].start != now:
            seconds.append(_Second(now))
        seconds[-1].num_scored += 1
        seconds[-1].num_flagged += flagged
        seconds[-1].total_probability += probability

    @property
    def on(self) -> bool:
        return self._mean(lambda second: second.num_flagged) > self._tolerated

    @property
    def mean_probability(self) -> float:
        """NaN without a recent scored reply: 0 would claim honesty."""
        return self._mean(lambda second: second.total_probability)

    def _mean(self, total: Callable[[_Second], float]) -> float:
        seconds = self._recent()
        num_scored = sum(second.num_scored for second in seconds)
        return sum(map(total, seconds)) / num_scored if num_scored else math.nan

    def _recent(self) -> deque[_Second]:
        while self._seconds and self._seconds[0].start + 1 <= self._clock() - self._window_seconds:
            self._seconds.popleft()
        return self._seconds
