"""The two engines, and the one way to start either."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from checkengine_probes.engines.base import Engine, Tap
    from checkengine_probes.model.checkpoint import Checkpoint

EngineName = Literal["transformers", "vllm"]


@dataclass(frozen=True)
class EngineOptions:
    """How to run a model. `arguments` are vLLM's own, under their Python names."""

    name: EngineName = "transformers"
    dtype: str = "auto"
    device: str = "auto"
    max_batch_size: int | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def runs_on_cpu(self) -> bool:
        import torch

        from checkengine_probes.model.load import choose_device

        # A process that has touched a GPU keeps some of its memory, which vLLM then lacks.
        if self.name == "vllm":
            return not torch.cuda.device_count()
        return choose_device(self.device).type == "cpu"


async def open_engine(checkpoint: Checkpoint, tap: Tap | None, options: EngineOptions) -> Engine:
    """Load the model without blocking the event loop."""
    if options.name == "vllm":
        from checkengine_probes.engines.vllm import open_vllm

        return await open_vllm(checkpoint, tap, options)
    from checkengine_probes.engines.transformers.engine import open_transformers

    return await open_transformers(checkpoint, tap, options)
