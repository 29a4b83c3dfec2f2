"""One piece of work in the embedded engine, and how far it has got."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne

from checkengine_probes.engines.base import Sampling
from checkengine_probes.engines.transformers.cache import KVCache
from checkengine_probes.engines.transformers.matcher import Matcher
from checkengine_probes.model.residuals import Rows
from checkengine_probes.system.errors import CheckEngineError


@dataclass(eq=False)
class Request:
    """Generation if it has `sampling`, log-probabilities if `candidates`, else projection."""

    ids: list[int]
    start: int  # the first position whose projections are still to be read
    depth: int  # how many layers its tokens must pass
    deliver: Callable[[object], None]  # takes each result, then None or an error
    tenant: str = ""
    sampling: Sampling | None = None
    matcher: Matcher | None = None
    candidates: Sequence[int] = ()
    logprobs: list[float] | None = None  # if wanted: of the token after each row that is read
    rng: random.Random = field(default_factory=random.Random)
    num_generated: int = 0
    num_computed: int = 0
    cache: KVCache = field(default_factory=KVCache)
    rows: list[Rows] = field(default_factory=list)
    guesses: list[int] = field(default_factory=list)  # at its next tokens, for this step to check
    due: int = 0  # the scheduler's token count by which it would be prefilled if it ran alone
    turn_ends: int = 0  # the `num_generated` at which it owes its place to a tenant that has none
    done: bool = False

    @property
    def num_pending(self) -> int:
        return len(self.ids) - self.num_computed

    @property
    def needs_logits(self) -> bool:
        """Whether anything is chosen after its last token."""
        if self.sampling:
            return self.num_generated < self.sampling.max_tokens
        return bool(self.candidates)

    def shared_with(self, other: Request) -> int:
        """How many leading tokens it could take from `other` instead of computing them."""
        if other.tenant != self.tenant or other.depth < self.depth:
            return 0
        differs = map(ne, self.ids, other.ids, strict=False)
        first_difference = next(compress(count(), differs), len(other.ids))
        return min(first_difference, self.start, len(self.ids) - 1)

    def drop_cache(self) -> None:
        self.cache, self.num_computed = KVCache(), 0

    def finish(self, error: CheckEngineError | None = None) -> None:
        self.done, self.matcher = True, None
        self.deliver(error)


Batch = list[tuple[Request, int]]  # each with the number of its pending tokens that the step takes
