"""Times the tap inside vLLM's engine process, which loads this as a worker extension."""

import time
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from checkengine_probes.engines.vllm.tap.scheduler import TapScheduler
from checkengine_probes.engines.vllm.tap.worker import TapWorker


class TapClock:
    _tap_seconds = 0.0

    def start_tap_clock(self) -> None:
        """The tap's own time is that in its methods, less that in those which they override."""
        self._time(TapWorker, "project", +1)
        for name in ("execute_model", "sample_tokens"):
            self._time(TapWorker, name, +1)
            self._time(TapWorker.__bases__[0], name, -1)
        for name in ("schedule", "update_from_output"):
            self._time(TapScheduler, name, +1)
            self._time(Scheduler, name, -1)

    def take_tap_seconds(self) -> float:
        seconds, self._tap_seconds = self._tap_seconds, 0.0
        return seconds

    def _time(self, owner: type, name: str, sign: int) -> None:
        method = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = method(*args, **kwargs)
            self._tap_seconds += sign * (time.perf_counter() - began)
            return result

        setattr(owner, name, timed)
