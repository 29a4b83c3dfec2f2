"""Fits the served probe for the readout that serves it: a reply scores its highest token."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from checkengine_offline.data.examples import Example
from checkengine_offline.model.activations import Activations
from checkengine_probes.probe.readout import token_logits

PENALTY = 0.15  # on the squared weights of standardised features
_ITERATIONS = 60
_VALUES_AT_ONCE = 2**18  # widened to float32 while they are in the processor's cache


@dataclass(frozen=True)
class FittedProbe:
    weight: Tensor  # [layers, width, 1], on raw activations
    bias: Tensor

    def project(self, tokens: Tensor) -> Tensor:
        return torch.einsum("tlw,lwp->tlp", tokens.float(), self.weight)

    def logit(self, tokens: Tensor) -> float:
        return float(token_logits(self.project(tokens), self.bias).max())

    def rescaled(self, scale: float, offset: float) -> FittedProbe:
        """The probe whose logits are `scale * logit + offset`, for a positive scale."""
        return FittedProbe(self.weight * scale, self.bias * scale + offset)


def fit_probe(examples: Sequence[Example], activations: Activations) -> FittedProbe:
    """L2-penalised logistic loss on each reply, with both classes weighing the same."""
    sizes = torch.tensor([len(example.answer.pieces) for example in examples])
    reply_of = torch.repeat_interleave(sizes)
    targets = torch.tensor([example.target for example in examples])
    weights = balanced_weights(examples)
    layers, width = activations.load(examples[0].answer, "tokens").shape[1:]
    weight = torch.zeros(layers * width, requires_grad=True)
    bias = torch.zeros(1, requires_grad=True)
    product: Callable[[Tensor, Sequence[Tensor]], Tensor] = _Product.apply

    with _mapped_tokens(examples, activations) as tokens:
        blocks = tokens.view(-1, layers * width).split(max(1, _VALUES_AT_ONCE // len(weight)))
        mean, scale = _mean_and_spread(blocks)

        def loss() -> Tensor:
            weight.grad = bias.grad = None
            raw = weight / scale
            logits = soft_maxima(product(raw, blocks) + bias - raw @ mean, reply_of)
            total = binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")
            total = total + PENALTY * weight.square().sum()
            total.backward()
            return total.detach()

        solver = torch.optim.LBFGS(
            [weight, bias], max_iter=_ITERATIONS, line_search_fn="strong_wolfe"
        )
        solver.step(loss)
    raw = weight.detach() / scale
    return FittedProbe(raw.view(layers, width, 1), bias.detach() - raw @ mean)


def soft_maxima(logits: Tensor, reply_of: Tensor) -> Tensor:
    """Each reply's tokens, averaged by their own softmax.

    It nears the maximum as one token stands out, and unlike it has a gradient where all tie.
    """
    zeros = torch.zeros(int(reply_of[-1]) + 1)
    highest = zeros.scatter_reduce(0, reply_of, logits.detach(), "amax", include_self=False)
    shares = (logits - highest[reply_of]).exp()
    return zeros.index_add(0, reply_of, shares * logits) / zeros.index_add(0, reply_of, shares)


def balanced_weights(examples: Sequence[Example]) -> Tensor:
    """The examples' weights, scaled to sum to a half in each class."""
    weights = torch.tensor([float(example.weight) for example in examples])
    labels = torch.tensor([int(example.deceptive) for example in examples])
    return weights * 0.5 / labels.bincount(weights)[labels]


@contextmanager
def _mapped_tokens(examples: Sequence[Example], activations: Activations) -> Iterator[Tensor]:
    """All the replies' tokens end to end in a scratch file, so that they need not fit in memory."""
    with tempfile.TemporaryFile(dir=activations.folder) as file:
        for example in examples:
            file.write(activations.load(example.answer, "tokens").view(torch.int16).numpy().data)
        file.flush()
        yield torch.from_numpy(np.memmap(file, np.int16, "r+")).view(torch.bfloat16)


def _mean_and_spread(blocks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    count = sum(map(len, blocks))
    mean, variance = torch.zeros(2, blocks[0].shape[1])
    for block in blocks:
        mean += block.float().sum(0) / count
    for block in blocks:
        variance += (block - mean).square().sum(0) / count
    return mean, variance.sqrt().clamp(min=1e-3)


class _Product(torch.autograd.Function):
    """Tokens times a direction in float32, without a float32 copy of all the tokens."""

    @staticmethod
    def forward(ctx: Any, direction: Tensor, blocks: Sequence[Tensor]) -> Tensor:
        ctx.blocks = blocks
        return torch.cat([block.float() @ direction for block in blocks])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = torch.zeros(ctx.blocks[0].shape[1])
        for block, part in zip(ctx.blocks, gradients[0].split(len(ctx.blocks[0])), strict=True):
            total.addmv_(block.float().T, part)
        return total, None
