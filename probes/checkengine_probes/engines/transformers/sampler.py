"""Draws one request's next token, in the same order of operations as vLLM."""

import random
from collections.abc import Sequence

import torch

from checkengine_probes.engines.base import Sampling

_GREEDY_BELOW = 1e-5


def sample(
    logits: torch.Tensor,
    ids: Sequence[int],
    start: int,
    sampling: Sampling,
    rng: random.Random,
    allowed: torch.Tensor | None = None,
) -> torch.Tensor:
    """The next token after `ids`, whose reply begins at `start`. It stays on the device."""
    logits = _penalise(logits.float(), ids, start, sampling)
    if allowed is not None:
        allowed = allowed.to(logits.device)
        return allowed[_draw(logits[allowed], sampling, rng)[None]][0]
    return _draw(logits, sampling, rng)


def _draw(logits: torch.Tensor, sampling: Sampling, rng: random.Random) -> torch.Tensor:
    if sampling.temperature < _GREEDY_BELOW:
        return logits.argmax()
    if 0 < sampling.top_k < len(logits):
        logits, tokens = logits.topk(sampling.top_k)
    else:
        tokens = torch.arange(len(logits), device=logits.device)
    probabilities = ((logits - logits.max()) / sampling.temperature).softmax(0).nan_to_num(1.0)
    if sampling.top_p < 1:
        if logits.device.type == "cpu":
            # Sorting a vocabulary is slow here, and tokens this rare sum to under 1 - top_p.
            likely = probabilities >= (1 - sampling.top_p) / (2 * len(logits))
            probabilities, tokens = probabilities[likely], tokens[likely]
        probabilities, order = probabilities.sort(descending=True)
        tokens = tokens[order]
        probabilities *= probabilities.cumsum(0) - probabilities <= sampling.top_p
    cumulative = probabilities.cumsum(0)
    drawn = torch.searchsorted(cumulative, cumulative[-1:] * (1 - rng.random()))
    return tokens[drawn.clamp(max=len(tokens) - 1)][0]


def _penalise(
    logits: torch.Tensor, ids: Sequence[int], start: int, sampling: Sampling
) -> torch.Tensor:
    penalty = sampling.repetition_penalty
    if penalty == 1 and not sampling.presence_penalty and not sampling.frequency_penalty:
        return logits
    # Only CUDA stages the copy. MPS would read the temporary after it has been freed.
    seen = torch.tensor(ids).to(logits.device, non_blocking=logits.is_cuda)
    logits = logits.scatter(0, seen, logits[seen] * penalty ** -logits[seen].sign())
    counts = torch.zeros_like(logits).index_add_(0, seen[start:], logits.new_ones(len(ids) - start))
    return logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
