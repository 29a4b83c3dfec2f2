"""Shares the batch and the queue among tenants, where vLLM serves requests as they came."""

import time
from collections import Counter
from typing import Any

from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler

from checkengine_probes.engines.vllm.tap.transport import order_of


class FairScheduler(Scheduler):  # type: ignore[misc]
    """Every tenant's first request comes before any tenant's second, and so on.

    If the next in line finds no room, the tenant with the most running gives one up, which
    resumes later. An operator's `--scheduling-policy priority` is left alone.
    """

    _passed_over: Any = None  # the request that was next in line in the last step

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_contended():
            return super().schedule(*args, **kwargs)
        places = _places([*self.running, *self.waiting])
        self.running.sort(key=places.__getitem__)  # short of memory, vLLM evicts the last
        queue = sorted(self.waiting, key=places.__getitem__)
        self.waiting.clear()
        self.waiting.extend(queue)
        first, evicted = queue[0], None
        if first is self._passed_over and self.running and places[self.running[-1]] > places[first]:
            self._preempt_request(self.running.pop(), time.monotonic())
            evicted = self.waiting.pop_request()  # a worker cannot resume it in the same step
        self._passed_over = first
        step = super().schedule(*args, **kwargs)
        if evicted:
            self.waiting.prepend_request(evicted)
        return step

    def _is_contended(self) -> bool:
        if not self.waiting or self.policy != SchedulingPolicy.FCFS:
            return False
        return len(set(map(_tenant_of, self.requests.values()))) > 1


def _places(requests: list[Any]) -> dict[Any, int]:
    """Each request's place among those of its tenant."""
    counts: Counter[str] = Counter()
    places = {}
    for request in requests:
        tenant = _tenant_of(request)
        counts[tenant] += 1
        places[request] = counts[tenant]
    return places


def _tenant_of(request: Any) -> str:
    order = order_of(request)
    return order["tenant"] if order else ""
