"""Our sampling settings in vLLM's terms."""

from typing import Any

from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from checkengine_probes.engines.base import Sampling

# Past these, float32 logits overflow. The tokens that are drawn no longer change well before.
_MIN_PENALTY, _MAX_PENALTY = 1e-6, 1e6


def sampling_params(sampling: Sampling, vocab_size: int, **more: Any) -> SamplingParams:
    """Every field is set, and numbers too large for vLLM's wire format become equivalent ones."""
    grammar = None
    if sampling.grammar is not None:
        grammar = StructuredOutputsParams(grammar=sampling.grammar)
    return SamplingParams(
        max_tokens=sampling.max_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k if 0 < sampling.top_k < vocab_size else 0,
        min_p=0.0,
        repetition_penalty=min(max(sampling.repetition_penalty, _MIN_PENALTY), _MAX_PENALTY),
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        seed=None if sampling.seed is None else sampling.seed % 2**63,  # to vLLM, -1 is no seed
        ignore_eos=True,
        stop_token_ids=[token for token in sampling.stop_ids if 0 <= token < vocab_size],
        structured_outputs=grammar,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        **more,
    )
