"""Reads a transformers model's residual stream. Layer k is the output of the k-th block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from checkengine_probes.system.errors import CheckEngineError

Rows = NDArray[np.float32]

# Per thread, so that saliency can run on a model that is also generating.
_watcher: ContextVar[Callable[[int, torch.Tensor], None] | None] = ContextVar(
    "watcher", default=None
)


class _DeepEnough(Exception):
    """Ends a forward pass after the last layer that anyone wants."""


def install_hooks(model: PreTrainedModel) -> None:
    num_layers = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == num_layers:
            for layer, block in enumerate(module, start=1):
                block.register_forward_hook(partial(_report, layer))
            return
    raise CheckEngineError(f"{type(model).__name__} has no list of blocks to read.")


def _report(layer: int, _block: torch.nn.Module, _inputs: Any, output: Any) -> None:
    if watcher := _watcher.get():
        watcher(layer, output[0] if isinstance(output, tuple) else output)


@contextmanager
def watching(layers: Sequence[int], *, stop_early: bool) -> Iterator[list[torch.Tensor]]:
    """Collect the [batch, tokens, width] stream at ascending `layers` from one forward pass.

    With `stop_early` the body ends at the deepest of them.
    """
    streams: list[torch.Tensor] = []

    def watch(layer: int, stream: torch.Tensor) -> None:
        if layer in layers:
            streams.append(stream)
            if stop_early and layer == layers[-1]:
                raise _DeepEnough

    previous = _watcher.set(watch)
    try:
        with suppress(_DeepEnough):
            yield streams
    finally:
        _watcher.reset(previous)


def project(streams: Sequence[torch.Tensor], weight: torch.Tensor | None) -> torch.Tensor:
    """Each layer's [tokens, width] times a tap's weight: [tokens, layers, projections]."""
    stacked = torch.stack(list(streams)).float()
    return (stacked if weight is None else stacked @ weight).transpose(0, 1)
