"""One request's keys and values."""

from dataclasses import dataclass, field

import torch

from checkengine_probes.engines.transformers.cpu.allocator import lasting_like

_PAGE_TOKENS = 64  # capacities are multiples of it, so that a cache is seldom copied


@dataclass
class KVCache:
    """For each layer, keys then values: [2, capacity, heads, width]."""

    layers: list[torch.Tensor] = field(default_factory=list)

    @property
    def num_bytes(self) -> int:
        return self.layers[0].nbytes * len(self.layers) if self.layers else 0

    def fork(self, num_tokens: int) -> "KVCache":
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
