"""What an engine offers. It works on token ids and knows nothing of text or thresholds."""

from bisect import bisect
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from transformers import PreTrainedModel

from checkengine_probes.model.residuals import Rows


@dataclass(frozen=True)
class Tap:
    """Where to read the residual stream, and the directions to project it on.

    Layer k is the stream after k blocks, before the final norm; `layers` ascend from 1.
    `weight` is [layers, width, projections] in float32. Without one the tap returns the whole
    stream, which training needs.
    """

    layers: tuple[int, ...]
    weight: torch.Tensor | None = None

    def count_within(self, depth: int | None) -> int:
        """How many of the layers are no deeper than `depth`."""
        return bisect(self.layers, depth) if depth else len(self.layers)


@dataclass(frozen=True)
class Sampling:
    """Every setting that shapes a reply. Engines inherit none from the checkpoint."""

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    repetition_penalty: float = 1.0  # counts the prompt and the reply
    presence_penalty: float = 0.0  # this and the next count the reply alone
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop_ids: frozenset[int] = frozenset()
    grammar: str | None = None  # in llguidance's Lark, as `grammar_for` writes it


class Step(NamedTuple):
    """A generated token and the [layers, projections] read *at* it; None without a tap."""

    token: int
    projections: Rows | None


def token_limit(context_length: int) -> int:
    """The most tokens in a prompt and its reply. Reading the last takes one more position."""
    return context_length - 1


class Engine(Protocol):
    """Every method may be called concurrently, and raises `EngineError` if the engine fails.

    A `tenant` is an opaque name for one caller. Tenants share no cached prefix, and get fair shares
    of the batch.
    """

    context_length: int
    dtype: str  # what it computes in, such as "bfloat16"

    @property
    def differentiable_model(self) -> PreTrainedModel | None:
        """The model, for saliency, if it is in this process."""

    @property
    def failure(self) -> str | None:
        """Why the engine is dead, or None while it works."""

    def generate(
        self, ids: Sequence[int], sampling: Sampling, tenant: str = ""
    ) -> AsyncGenerator[Step]:
        """Continue `ids` until a stop id, which is not yielded, or for `max_tokens` steps.

        The caller keeps `len(ids) + max_tokens` below `context_length`. Closing aborts.
        """

    async def project(
        self, ids: Sequence[int], start: int, tenant: str = "", depth: int | None = None
    ) -> Rows:
        """The [len(ids) - start, layers, projections] read at the given tokens.

        `depth` is one of the tap's layers. Those past it are left out, and need not be computed.
        """

    async def project_and_rate(self, ids: Sequence[int], start: int) -> tuple[Rows, list[float]]:
        """What `project` gives and each of those tokens' log-probability. `start` is above 0."""

    async def next_logprobs(self, ids: Sequence[int], candidates: Sequence[int]) -> list[float]:
        """The log-probability, over the whole vocabulary, that each candidate comes next."""

    async def close(self) -> None:
        """Fail what is in flight and free the model."""


async def prepare_for_grammars(engine: Engine) -> None:
    """Have a server's engine index its vocabulary now. That pauses every reply for a second."""
    async for _ in engine.generate([0], Sampling(1, grammar="start: /./")):
        pass
