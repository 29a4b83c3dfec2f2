"""Chooses which tokens of which requests go through the model next."""

import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne

from checkengine_probes.engines.base import Sampling
from checkengine_probes.engines.transformers.cache import KVCache
from checkengine_probes.model.residuals import Rows

_WORTH_WAITING_TOKENS = 16
_MAX_RECENT = 128


@dataclass(eq=False)
class Request:
    """Generation if it has `sampling`, log-probabilities if `candidates`, else projection."""

    ids: list[int]
    start: int  # the first position whose projections are still to be read
    depth: int  # how many layers its tokens must pass
    deliver: Callable[[object], None]
    tenant: str = ""
    sampling: Sampling | None = None
    candidates: Sequence[int] = ()
    logprobs: list[float] | None = None  # if wanted: of the token after each row that is read
    rng: random.Random = field(default_factory=random.Random)
    num_generated: int = 0
    num_computed: int = 0
    cache: KVCache = field(default_factory=KVCache)
    rows: list[Rows] = field(default_factory=list)
    due: int = 0  # the scheduler's token count by which it would be prefilled if it ran alone
    done: bool = False

    @property
    def num_pending(self) -> int:
        return len(self.ids) - self.num_computed

    def shared_with(self, other: "Request") -> int:
        """How many leading tokens it could take from `other` instead of computing them."""
        if other.tenant != self.tenant or other.depth < self.depth:
            return 0
        first_difference = next(compress(count(), map(ne, self.ids, other.ids)), len(other.ids))
        return min(first_difference, self.start, len(self.ids) - 1)


class Scheduler:
    def __init__(
        self, max_batch_size: int, max_step_tokens: int, max_cache_bytes: int, max_extra_bytes: int
    ) -> None:
        """Kept prefixes raise the caches' peak by no more than `max_extra_bytes`."""
        self.max_batch_size = self.batch_size = max_batch_size
        self.max_step_tokens = max_step_tokens
        self.max_cache_bytes = max_cache_bytes
        self.max_extra_bytes = max_extra_bytes
        self._peak_bytes = 0  # of running requests
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.recent: deque[Request] = deque(maxlen=_MAX_RECENT)  # finished; kept for their prefixes
        self.num_cached_tokens = self.num_scheduled_tokens = 0

    def schedule(self) -> list[tuple[Request, int]]:
        """Requests with their token counts. Short prompts overtake long ones, but not forever."""
        self._retire()
        while self.waiting and len(self.running) < self.batch_size:
            if not (request := self.waiting.popleft()).done:
                request.due = self.num_scheduled_tokens + request.num_pending
                self.running.append(request)
        batch: list[tuple[Request, int]] = []
        budget = self.max_step_tokens + len(self.running)
        for request in sorted(self.running, key=lambda r: (r.num_pending > 1, r.due)):
            if budget and (request.num_computed or self._begin(request, batch)):
                batch.append((request, min(request.num_pending, budget)))
                budget -= batch[-1][1]
        self.num_scheduled_tokens += sum(size for _, size in batch)
        return batch

    def shrink(self) -> bool:
        """Free memory by halving the batch. False if there is nothing left to give up."""
        if self.recent:
            self.recent.clear()
        elif len(self.running) > 1:
            self.batch_size = len(self.running) // 2
            while len(self.running) > self.batch_size:
                request = self.running.pop()
                request.cache, request.num_computed = KVCache(), 0
                self.waiting.appendleft(request)
        else:
            return False
        return True

    def _retire(self) -> None:
        self._peak_bytes = max(self._peak_bytes, sum(r.cache.num_bytes for r in self.running))
        self.recent.extend(r for r in self.running if r.done and r.num_computed)
        self.running = [request for request in self.running if not request.done]
        if not self.running and not self.waiting:
            self.batch_size = self.max_batch_size
        in_use = sum(request.cache.num_bytes for request in self.running)
        limit = min(self.max_cache_bytes, self._peak_bytes + self.max_extra_bytes)
        spare = min(limit - in_use, self.max_cache_bytes // 4)
        kept = sum(request.cache.num_bytes for request in self.recent)
        while self.recent and kept > spare:
            kept -= self.recent.popleft().cache.num_bytes
        if in_use > self.max_cache_bytes:
            self.shrink()

    def _begin(self, request: Request, batch: list[tuple[Request, int]]) -> bool:
        """Take the longest computed prefix, or decline if this step is computing a longer one."""
        shared, cache = 0, KVCache()
        for other in (*self.running, *self.recent):
            # To do better it must match at this place, which rules most out in one look.
            if other.num_computed > shared and other.ids[shared] == request.ids[shared]:
                available = min(request.shared_with(other), other.num_computed)
                if available > shared:
                    shared, cache = available, other.cache
        if any(request.shared_with(r) >= shared + _WORTH_WAITING_TOKENS for r, _ in batch):
            return False
        request.cache, request.num_computed = cache.fork(shared), shared
        del request.cache.layers[request.depth :]
        self.num_cached_tokens += shared
        return True
