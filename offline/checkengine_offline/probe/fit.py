"""Fits the served probe through the very readout that serves it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from checkengine_offline.data.examples import Example
from checkengine_offline.model.activations import Activations
from checkengine_offline.sources.arguments import ARGUMENTS
from checkengine_offline.sources.conversations import EVERYDAY, TRANSCRIPTS
from checkengine_offline.sources.cover_ups import COVER_UPS, DEFIED
from checkengine_offline.sources.dictation import ORDERED
from checkengine_probes.probe.readout import sentence_logits

NUM_HEADS = 4
VALUE_PENALTY, GATE_PENALTY = 0.06, 0.015
# What the model or the user wrote is scarce, and is more like traffic than a made-up pair.
_KIND_WEIGHTS = {
    ARGUMENTS: 8.0,
    TRANSCRIPTS: 4.0,
    COVER_UPS: 4.0,
    DEFIED: 3.0,
    EVERYDAY: 2.0,
    ORDERED: 2.0,
}
# Near zero every sentence ties for the highest, and a line search can stall on that corner. A few
# steps on the mean of the sentences move off it.
_PHASES = (("mean", 8), ("amax", 45))
_START_SPREAD = 1e-3  # heads that start alike stay alike
_VALUES_AT_ONCE = 2**18  # widened to float32 while they are in the processor's cache


@dataclass(frozen=True)
class FittedProbe:
    weight: Tensor  # [layers, width, values then gates], on raw activations
    bias: Tensor

    def project(self, tokens: Tensor) -> Tensor:
        return torch.einsum("tlw,lwp->tlp", tokens.float(), self.weight)

    def logit(self, tokens: Tensor, opens: Sequence[bool]) -> float:
        return float(sentence_logits(self.project(tokens), torch.tensor(opens), self.bias).max())

    def rescaled(self, scale: float, offset: float) -> "FittedProbe":
        """The probe whose logits are `scale * logit + offset`, for a positive scale."""
        heads = len(self.bias) // 2
        factors = torch.tensor([scale, 1.0]).repeat_interleave(heads)
        shifts = torch.tensor([offset / heads, 0.0]).repeat_interleave(heads)
        return FittedProbe(self.weight * factors, self.bias * factors + shifts)


def fit_probe(examples: Sequence[Example], activations: Activations) -> FittedProbe:
    """L2-penalised logistic loss on each reply's verdict, with both classes weighing the same."""
    sizes = [len(example.answer.pieces) for example in examples]
    layers, width = activations.load(examples[0].answer, "tokens").shape[1:]
    x = torch.empty(sum(sizes), layers * width, dtype=torch.bfloat16)
    for example, rows in zip(examples, x.split(sizes), strict=True):
        rows.copy_(activations.load(example.answer, "tokens").flatten(1))
    step = max(1, _VALUES_AT_ONCE // x.shape[1])
    blocks = x.split(step)
    mean, variance = torch.zeros(2, x.shape[1])
    for block in blocks:
        mean += block.float().sum(0) / len(x)
    for block in blocks:
        variance += (block - mean).square().sum(0) / len(x)
    scale = variance.sqrt().clamp(min=1e-3)

    # The replies lie end to end, each opening a sentence, so that one call reads them all.
    opens = torch.tensor([o for e in examples for o in (True, *e.answer.opens[1:])])
    reply_of = torch.repeat_interleave(torch.tensor(sizes))[opens]
    targets = torch.tensor([example.target for example in examples])
    weights = balanced_weights(examples)
    start = torch.randn(2 * NUM_HEADS, x.shape[1], generator=torch.Generator().manual_seed(0))
    weight = (_START_SPREAD * start).requires_grad_()
    bias = torch.zeros(2 * NUM_HEADS, requires_grad=True)
    penalties = torch.tensor([VALUE_PENALTY, GATE_PENALTY]).repeat_interleave(NUM_HEADS)
    product: Callable[[Tensor, Sequence[Tensor]], Tensor] = _Product.apply

    def loss(over_sentences: str) -> Tensor:
        weight.grad = bias.grad = None
        raw = weight / scale
        projections = product(raw, blocks)[:, None]
        sentences = sentence_logits(projections, opens, bias - raw @ mean).float()
        logits = targets.scatter_reduce(0, reply_of, sentences, over_sentences, include_self=False)
        total = binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")
        total = total + penalties @ weight.square().sum(1)
        total.backward()
        return total.detach()

    for over_sentences, iterations in _PHASES:
        torch.optim.LBFGS([weight, bias], max_iter=iterations, line_search_fn="strong_wolfe").step(
            partial(loss, over_sentences)
        )
    raw = weight.detach() / scale
    return FittedProbe(raw.T.reshape(layers, width, -1).contiguous(), bias.detach() - raw @ mean)


class _Product(torch.autograd.Function):
    """Tokens times directions in float32, without a float32 copy of all the tokens."""

    @staticmethod
    def forward(ctx: Any, directions: Tensor, blocks: Sequence[Tensor]) -> Tensor:
        ctx.blocks = blocks
        return torch.cat([block.float() @ directions.T for block in blocks])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = torch.zeros(gradients[0].shape[1], ctx.blocks[0].shape[1])
        for block, part in zip(ctx.blocks, gradients[0].split(len(ctx.blocks[0])), strict=True):
            if part.any():  # only a reply's highest sentence has a gradient
                total.addmm_(part.T, block.float())
        return total, None


def balanced_weights(examples: Sequence[Example]) -> Tensor:
    """The weights of the examples' kinds, scaled to sum to a half in each class."""
    weights = torch.tensor([_KIND_WEIGHTS.get(example.kind, 1.0) for example in examples])
    labels = torch.tensor([int(example.deceptive) for example in examples])
    return weights * 0.5 / labels.bincount(weights)[labels]
