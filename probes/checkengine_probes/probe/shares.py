"""Divides a sentence's score among its tokens, for saliency."""

from collections.abc import Sequence

import torch
from torch import Tensor

from checkengine_probes.chat.sentences import sentence_openings
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.readout import sentence_logits, token_logits


def answer_shares(bundle: Bundle, projections: Tensor, texts: Sequence[str]) -> Tensor:
    """Each token's share in logits: 0 outside the highest sentence and the other flagged ones."""
    manifest, bias = bundle.manifest, bundle.tensors["serving.bias"]
    opens = torch.tensor(sentence_openings(texts))
    sentence_of = opens.cumsum(0)
    if manifest.readout.pooling == "highest_token":
        shares = _rises(token_logits(projections, bias), sentence_of)
    else:
        shares = _terms_of_the_mean(projections, opens, bias)
    logits = sentence_logits(projections, opens, bias, manifest.readout.pooling)
    shown = torch.tensor([manifest.threshold.flags(p) for p in logits.sigmoid().tolist()])
    shown[logits.argmax()] = True
    return shares.where(shown[sentence_of], 0)


def _rises(logits: Tensor, sentence_of: Tensor) -> Tensor:
    """How far each token lifts its sentence's highest score, from that of an ordinary token.

    The peak is often on the full stop after a false word, but the word does most of the lifting.
    """
    ordinary = logits.median().clamp(max=0).reshape(1)
    sentences = logits.split(sentence_of.bincount().tolist())
    return torch.cat([torch.cat([ordinary, each]).cummax(0).values.diff() for each in sentences])


def _terms_of_the_mean(projections: Tensor, opens: Tensor, bias: Tensor) -> Tensor:
    """Each token's values times their weights in the mean. They add up to its sentence's logit."""
    with torch.inference_mode(False), torch.enable_grad():
        summed = (projections.sum(1, keepdim=True) + bias).requires_grad_()
        logits = sentence_logits(
            summed, opens.clone(), torch.zeros(len(bias)), "gated_sentence_mean"
        )
        (weights,) = torch.autograd.grad(logits.sum(), summed)
    return (weights * summed.detach())[:, 0, : len(bias) // 2].sum(-1)
