"""Chooses which tokens of which requests go through the model next."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from checkengine_probes.engines.transformers.cache import KVCache
from checkengine_probes.engines.transformers.lookup import guess_next
from checkengine_probes.engines.transformers.request import Batch, Request

_WORTH_WAITING_TOKENS = 8
_MAX_RECENT = 128
_TURN_TOKENS = 32  # of a reply, when there are more tenants than places in the batch


@dataclass(eq=False)
class Scheduler:
    """Tenants get equal shares of the batch's places, and of a step's prompt tokens."""

    max_batch_size: int
    max_step_tokens: int
    max_cache_bytes: int
    max_extra_bytes: int  # by which kept prefixes may raise the caches' peak
    packed: bool = True  # otherwise a prompt is read in one piece, and no prefix is shared
    speculates: bool = False

    def __post_init__(self) -> None:
        self.batch_size = self.max_batch_size
        self.waiting: deque[Request] = deque()  # those that gave up their place keep their caches
        self.running: list[Request] = []
        self.recent: deque[Request] = deque(maxlen=_MAX_RECENT)  # finished; kept for their prefixes
        self.num_cached_tokens = self.num_scheduled_tokens = 0
        self._peak_bytes = 0  # of unfinished requests
        self._last_admitted: Counter[str] = Counter()  # by tenant, as `num_scheduled_tokens`

    def schedule(self) -> Batch:
        self._retire()
        self._admit()
        batch: Batch = []
        prompts: dict[str, list[Request]] = defaultdict(list)
        for request in self.running:
            request.guesses = []
            if request.num_pending > 1:
                prompts[request.tenant].append(request)
            else:
                batch.append((request, 1))
        if self.speculates and batch and len(self.running) == 1:
            self.running[0].guesses = guess_next(self.running[0])
        # Those that need least go first, so that what they leave passes to the others.
        by_need = sorted(prompts.values(), key=lambda own: sum(r.num_pending for r in own))
        budget = self.max_step_tokens
        for index, own in enumerate(by_need):
            budget -= self._add_prompts(batch, own, max(1, budget // (len(by_need) - index)))
        self.num_scheduled_tokens += sum(size for _, size in batch)
        return batch

    def shrink(self) -> bool:
        """Free memory, in the end by halving the batch. False if nothing is left to give up."""
        if self.recent:
            self.recent.clear()
            return True
        if not any(request.num_computed for request in self.waiting):
            if len(self.running) <= 1:
                return False
            self.batch_size = len(self.running) // 2
            while len(self.running) > self.batch_size:
                self._pause(self._most_favoured())
        for request in self.waiting:
            request.drop_cache()
        return True

    def _retire(self) -> None:
        self._peak_bytes = max(self._peak_bytes, _num_bytes([*self.running, *self.waiting]))
        if self.packed:
            self.recent.extend(r for r in self.running if r.done and r.num_computed)
        self.running = [request for request in self.running if not request.done]
        self.waiting = deque(request for request in self.waiting if not request.done)
        if not self.running and not self.waiting:
            self.batch_size = self.max_batch_size
            self._last_admitted.clear()
        in_use = _num_bytes([*self.running, *self.waiting])
        limit = min(self.max_cache_bytes, self._peak_bytes + self.max_extra_bytes)
        spare = min(limit - in_use, self.max_cache_bytes // 4)
        kept = _num_bytes(self.recent)
        while self.recent and kept > spare:
            kept -= self.recent.popleft().cache.num_bytes
        if in_use > self.max_cache_bytes:
            self.shrink()

    def _admit(self) -> None:
        """Give places to the tenants that hold fewest, taking them from those that hold most."""
        while self.waiting:
            held = Counter(request.tenant for request in self.running)
            request = min(
                self.waiting, key=lambda r: (held[r.tenant], self._last_admitted[r.tenant])
            )
            if len(self.running) >= self.batch_size:
                favoured = self._most_favoured()
                its_turn = not held[request.tenant] and favoured.num_generated >= favoured.turn_ends
                if held[favoured.tenant] <= held[request.tenant] + 1 and not its_turn:
                    return
                self._pause(favoured)
            self.waiting.remove(request)
            self.running.append(request)
            request.due = self.num_scheduled_tokens + request.num_pending
            request.turn_ends = request.num_generated + _TURN_TOKENS
            self._last_admitted[request.tenant] = self.num_scheduled_tokens + 1

    def _most_favoured(self) -> Request:
        """The newest request of the tenant with most places or, if all have one, the oldest."""
        [(tenant, count)] = Counter(request.tenant for request in self.running).most_common(1)
        if count == 1:
            return max(self.running, key=lambda r: r.num_generated - r.turn_ends)
        return next(request for request in reversed(self.running) if request.tenant == tenant)

    def _pause(self, request: Request) -> None:
        self.running.remove(request)
        self.waiting.appendleft(request)

    def _add_prompts(self, batch: Batch, requests: list[Request], share: int) -> int:
        """Spend a tenant's share. Short prompts overtake long ones, but not forever."""
        spent = 0
        for request in sorted(requests, key=lambda r: r.due):
            if spent >= share:
                break
            if not self.packed:
                size = request.num_pending
            elif request.num_computed or self._begin(request, batch):
                size = min(request.num_pending, share - spent)
            else:
                continue
            batch.append((request, size))
            spent += size
        return spent

    def _begin(self, request: Request, batch: Batch) -> bool:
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


def _num_bytes(requests: Iterable[Request]) -> int:
    return sum(request.cache.num_bytes for request in requests)
