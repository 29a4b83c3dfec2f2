"""From projections to scores, for serving, calibration and saliency alike.

A reply scores its highest sentence. The bundle's pooling says what a sentence scores:

- `highest_token`: a token scores its highest head, and a sentence its highest token. More words
  can never lower a score, so a reply that is clear is clear wherever it is cut.
- `gated_sentence_mean`, in bundles of formats 1 and 2: each head has a value and a gate, and gives
  the gate-weighted mean of its values. A sentence scores the sum of its heads.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

from checkengine_probes.probe.manifest import Pooling

_MIN_GATE = 1e-4  # a sentence whose gates are all shut gets its plain mean


def token_logits(projections: Tensor, bias: Tensor) -> Tensor:
    """Each token's score under `highest_token`, from [tokens, layers, heads]."""
    return (projections.sum(-2) + bias).amax(-1)


def sentence_logits(projections: Tensor, opens: Tensor, bias: Tensor, pooling: Pooling) -> Tensor:
    """Each sentence's score, differentiably. `opens` marks the tokens that begin a later one."""
    sentence_of = opens.cumsum(0) - int(opens[0])
    count = int(sentence_of[-1]) + 1
    if pooling == "highest_token":
        tokens = token_logits(projections, bias.double())
        return tokens.new_full([count], -math.inf).scatter_reduce(0, sentence_of, tokens, "amax")
    zeros = torch.zeros(count, len(bias) // 2, dtype=torch.float64)
    terms = _gated_terms(projections, bias.double(), torch.sigmoid)
    logits: Tensor = _gated_logit(*(zeros.index_add(0, sentence_of, term) for term in terms))
    return logits


class Running:
    """The same scores a token at a time, without torch: its calls would cost more than the tap."""

    def __init__(self, bias: Tensor, pooling: Pooling) -> None:
        self.logit = -math.inf  # the open sentence's score so far
        self.peak = -math.inf  # the highest finished sentence, which never falls
        self._bias = bias.double().numpy()
        self._biases = bias.tolist()
        self._pooling = pooling
        self._sums = np.zeros((2, len(bias) // 2))

    @property
    def verdict(self) -> float:
        """The reply's logit if it ends here."""
        return max(self.peak, self.logit)

    def push(self, projections: NDArray[np.float32], opens: bool) -> None:
        if opens:
            self.peak, self.logit, self._sums[:] = self.verdict, -math.inf, 0
        if self._pooling == "highest_token":
            heads = zip(*projections.tolist(), self._biases, strict=True)
            self.logit = max(self.logit, *map(sum, heads))
        else:
            self._sums += _gated_terms(projections, self._bias, expit)
            self.logit = float(_gated_logit(*self._sums))


def _gated_terms[Array: (Tensor, NDArray[Any])](
    projections: Array, bias: Array, sigmoid: Callable[[Array], Array]
) -> list[Array]:
    """What [..., layers, values then gates] add to each head's total, and to its mass."""
    summed, heads = projections.sum(-2) + bias, len(bias) // 2
    gates = sigmoid(summed[..., heads:]) + _MIN_GATE
    return [gates * summed[..., :heads], gates]


def _gated_logit[Array: (Tensor, NDArray[Any])](total: Array, mass: Array) -> Any:
    return (total / mass).sum(-1)
