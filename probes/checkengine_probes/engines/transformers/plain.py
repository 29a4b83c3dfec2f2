"""Runs one request at a time through a model's own attention and cache, as `generate` does.

This serves the architectures that `attention.py` cannot pack. A prompt is read in one piece,
because not every recurrent layer can resume with more than one token.
"""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from checkengine_probes.engines.transformers.request import Request
from checkengine_probes.model.residuals import watching
from checkengine_probes.system.errors import CheckEngineError
from checkengine_probes.system.memory import is_out_of_memory

# vLLM holds transformers at a release from before this was renamed.
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


def plain_forward(model: PreTrainedModel, request: Request, **inputs: Any) -> torch.Tensor:
    """The logits. The request's cache moves on, layer by layer, even if the pass fails."""
    output = model(**inputs, **{_CACHE: request.cache.plain}, use_cache=True)
    request.cache.plain = getattr(output, _CACHE)
    logits: torch.Tensor = output.logits
    return logits


@torch.inference_mode()
def use_plain_attention(model: PreTrainedModel) -> None:
    """Refuse at start-up a model that would fail its first request."""
    config = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default kernel ignores the cap
    refusal = f"The transformers engine cannot run {type(model).__name__}"
    request = Request([], 0, config.num_hidden_layers, lambda _: None)
    ids = torch.zeros(1, 3, dtype=torch.long, device=model.device)
    try:
        with watching([1], stop_early=False) as streams:
            logits = plain_forward(model, request, input_ids=ids, logits_to_keep=ids[0, :1])
            plain_forward(model, request, input_ids=ids[:, :1], logits_to_keep=1)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise CheckEngineError(f"{refusal}: {error}. Try --engine vllm.") from error
    if not hasattr(request.cache.plain, "layers") or logits.shape[1] != 1:
        raise CheckEngineError(f"{refusal}, which decodes in a way of its own. Try --engine vllm.")
    if streams[0].shape != (*ids.shape, config.hidden_size):
        raise CheckEngineError(f"{refusal}, which has no single residual stream for a probe.")
