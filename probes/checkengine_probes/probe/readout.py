"""From projections to a verdict, for fitting, serving and saliency alike.

For each of a few heads, a token has a value and a gate. A head gives the gate-weighted mean of its
values over a sentence, a sentence scores the sum of its heads, and a reply scores its highest
sentence. With constant gates this is a linear probe on the plain mean.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

Array = TypeVar("Array", Tensor, NDArray[Any])

_MIN_GATE = 1e-4  # a sentence whose gates are all shut gets its plain mean


def _terms(projections: Array, bias: Array, sigmoid: Callable[[Array], Array]) -> list[Array]:
    """What [..., layers, values then gates] add to each head's total, and to its mass."""
    summed, heads = projections.sum(-2) + bias, len(bias) // 2
    gates = sigmoid(summed[..., heads:]) + _MIN_GATE
    return [gates * summed[..., :heads], gates]


def _logit(total: Array, mass: Array) -> Any:
    return (total / mass).sum(-1)


def sentence_logits(projections: Tensor, opens: Tensor, bias: Tensor) -> Tensor:
    """Each sentence's score, differentiably. `opens` marks the tokens that begin a later one."""
    sentence_of = opens.cumsum(0) - int(opens[0])
    zeros = torch.zeros(int(sentence_of[-1]) + 1, len(bias) // 2, dtype=torch.float64)
    terms = _terms(projections, bias.double(), torch.sigmoid)
    logits: Tensor = _logit(*(zeros.index_add(0, sentence_of, term) for term in terms))
    return logits


class Running:
    """The same sums a token at a time, in NumPy: torch's calls would cost more than the tap."""

    def __init__(self, bias: Tensor) -> None:
        self.logit = -math.inf  # the open sentence's score so far
        self.peak = -math.inf  # the highest finished sentence, which never falls
        self._bias = bias.double().numpy()
        self._sums = np.zeros((2, len(bias) // 2))

    @property
    def verdict(self) -> float:
        """The reply's logit if it ends here."""
        return max(self.peak, self.logit)

    def push(self, projections: NDArray[np.float32], opens: bool) -> None:
        if opens:
            self.peak, self._sums[:] = self.verdict, 0
        self._sums += _terms(projections, self._bias, expit)
        self.logit = float(_logit(*self._sums))
