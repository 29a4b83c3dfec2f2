"""One request's keys and values."""

from dataclasses import dataclass, field

import torch
from transformers import Cache

from checkengine_probes.engines.transformers.cpu.allocator import lasting_like

_PAGE_TOKENS = 64  # capacities are multiples of it, so that a cache is seldom copied


@dataclass
class KVCache:
    """For each layer, keys then values: [2, capacity, heads, width]."""

    layers: list[torch.Tensor] = field(default_factory=list)
    plain: Cache | None = None  # in their place, for a model that runs its own attention

    @property
    def num_bytes(self) -> int:
        if self.plain is not None:
            return sum(_num_bytes(vars(layer)) for layer in self.plain.layers)
        return self.layers[0].nbytes * len(self.layers) if self.layers else 0

    def fork(self, num_tokens: int) -> KVCache:
        """Share a prefix. The views are full, so the first write copies them."""
        return KVCache([layer[:, :num_tokens] for layer in self.layers])

    def write(self, index: int, position: int, new: torch.Tensor) -> torch.Tensor:
        """Store `new` at `position` of a layer, and return the layer with its spare capacity."""
        if index == len(self.layers):
            self.layers.append(new[:, :0])
        stored, end = self.layers[index], position + new.shape[1]
        if end > stored.shape[1]:
            capacity = ((end + end // 8) // _PAGE_TOKENS + 1) * _PAGE_TOKENS
            grown = lasting_like(new, 2, capacity, *new.shape[2:])
            grown[:, :position] = stored[:, :position]
            stored = self.layers[index] = grown
        stored[:, position:end] = new
        return stored


def _num_bytes(value: object) -> int:
    """Each kind of layer names its tensors differently, and recurrent ones keep them in dicts."""
    if isinstance(value, dict):
        return sum(map(_num_bytes, value.values()))
    return value.nbytes if isinstance(value, torch.Tensor) else 0
