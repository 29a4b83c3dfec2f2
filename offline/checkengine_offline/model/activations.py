"""The residual stream of each answer, in a file of its own under a hash of its tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch
from safetensors import safe_open
from safetensors.torch import save

from checkengine_offline.data.examples import Answer
from checkengine_offline.model.journal import key_of
from checkengine_probes.model.residuals import Rows
from checkengine_probes.system.files import replacing

# `last` and `mean` are [layers read, width]; `tokens` is [answer tokens, chosen layers, width].
Feature = Literal["last", "mean", "tokens"]


def read_feature(file: Path, feature: Feature) -> torch.Tensor:
    with safe_open(file, "pt", backend="pread") as tensors:
        tensor: torch.Tensor = tensors.get_tensor(feature)
        return tensor


class Activations:
    def __init__(self, folder: Path, model_key: str, layers: Sequence[int]) -> None:
        self.layers = list(layers)
        self.folder = folder
        self._model_key = model_key

    def file(self, answer: Answer) -> Path:
        positions = [answer.start + position for position in answer.positions]
        key = key_of(self._model_key, self.layers, answer.ids, positions)
        return self.folder / f"{key}.safetensors"

    def depth(self, answer: Answer) -> int:
        """The deepest layer that is stored, or 0."""
        if not (file := self.file(answer)).exists():
            return 0
        with safe_open(file, "pt") as tensors:
            return int(tensors.get_slice("last").get_shape()[0])

    def at_layers(self, streams: Rows) -> torch.Tensor:
        """The served layers of a [tokens, every layer, width] stream."""
        return torch.from_numpy(streams[:, [layer - 1 for layer in self.layers]])

    def save(self, answer: Answer, streams: Rows) -> None:
        """Keep what is needed of the [answer tokens, layers, width] stream."""
        whole = torch.from_numpy(streams)
        features = {
            "last": whole[-1],
            "mean": whole.mean(0),
            "tokens": self.at_layers(streams),
        }
        # Unlike float16, bfloat16 holds the few huge activations that most models have.
        data = save({name: tensor.bfloat16().contiguous() for name, tensor in features.items()})
        with replacing(self.file(answer)) as draft:
            draft.write_bytes(data)

    def load(self, answer: Answer, feature: Feature) -> torch.Tensor:
        return read_feature(self.file(answer), feature)
