"""Attention over requests laid end to end in one row, each with a cache of its own.

Nothing is padded, so requests of any length share the matrix products of a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from checkengine_probes.engines.transformers.cache import KVCache

_NAME = "checkengine"
# The families whose packed pass is tested against their own. Others may mix tokens outside
# attention, or in it in ways that it is not told of, so they take the plain path.
PACKED_FAMILIES = (
    *("llama", "smollm3", "phi3", "granite", "olmo2", "olmo3", "cohere", "cohere2"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "deepseek_v2", "deepseek_v3"),
    *("mistral", "mixtral", "ministral", "ministral3", "gemma", "gemma3_text", "glm4", "glm4_moe"),
)
_UPCAST_ELEMENTS = 2**18  # of keys at a time, so that their float32 copy stays in the CPU's cache


@dataclass(frozen=True)
class Segment:
    """The tokens that one request adds in a step."""

    cache: KVCache
    position: int
    num_tokens: int
    depth: int  # layers past this one run only for the sake of other requests
    # What one layer has worked out, for the others of its shape.
    masks: dict[int, Tensor] = field(default_factory=dict)
    bags: dict[tuple[int, int, torch.Size], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def first_seen(self, window: int | None) -> int:
        return max(0, self.position + 1 - window) if window else 0


def attend(
    layer: int,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    segments: Sequence[Segment],
    scale: float,
    window: int | None,
) -> Tensor:
    """Each tensor, and the result, is [tokens, heads, width]."""
    pairs, outputs, start = torch.stack([keys, values]), [], 0
    # The scheduler puts the requests that add one token first.
    ones = list(takewhile(lambda s: s.num_tokens == 1 and layer < s.depth, segments))
    if ones and queries.is_cpu:
        start = len(ones)
        outputs.append(
            _decode_on_cpu(layer, queries[:start], pairs[:, :start], ones, scale, window)
        )
    for segment in segments[start:]:
        rows = slice(start, start + segment.num_tokens)
        start = rows.stop
        if layer >= segment.depth:
            outputs.append(torch.zeros_like(queries[rows]))
            continue
        stored = segment.cache.write(layer, segment.position, pairs[:, rows])
        seen = stored[:, segment.first_seen(window) : segment.position + segment.num_tokens]
        outputs.append(_attend_many(queries[rows], seen, segment, scale, window))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _attend_many(
    query: Tensor, seen: Tensor, segment: Segment, scale: float, window: int | None
) -> Tensor:
    size, num_seen = len(query), seen.shape[1]
    window = min(window or num_seen, num_seen)
    causal, mask = size == window == num_seen, None
    if size > 1 and not causal:
        if window not in segment.masks:
            mask = query.new_ones(size, num_seen, dtype=torch.bool).tril(num_seen - size)
            segment.masks[window] = mask.triu(num_seen - size - window + 1)
        mask = segment.masks[window]
    keys, values = seen.transpose(1, 2).split(1)
    query = query.transpose(0, 1)[None]
    if query.is_cuda and (mask is not None or query.dtype == torch.float32):
        # CUDA's kernel for these cannot share keys between heads, and its fallback is quadratic.
        group = query.shape[1] // keys.shape[1]
        keys, values = repeat_kv(keys, group), repeat_kv(values, group)
    return scaled_dot_product_attention(
        query, keys, values, mask, is_causal=causal, scale=scale, enable_gqa=True
    )[0].transpose(0, 1)


def _decode_on_cpu(
    layer: int,
    queries: Tensor,
    pairs: Tensor,
    segments: Sequence[Segment],
    scale: float,
    window: int | None,
) -> Tensor:
    """One token for each segment. The CPU's attention kernel is slow on a single row.

    Scores need float32, so keys are upcast. Values are read in place: a weighted sum of chosen
    rows is what `embedding_bag` computes, and it adds in float32.
    """
    count, num_heads, width = queries.shape
    num_kv_heads, outputs = pairs.shape[2], []
    grouped = (queries.float() * scale).reshape(count, num_kv_heads, -1, width)
    row = num_kv_heads * width
    block = max(1, _UPCAST_ELEMENTS // row)
    for segment, query, new in zip(segments, grouped, pairs[:, :, None].unbind(1), strict=True):
        stored = segment.cache.write(layer, segment.position, new)
        first, end = segment.first_seen(window), segment.position + 1
        # `stored[0, first:end].permute(1, 2, 0)` in one call, as calls cost more than the sums.
        keys = stored.as_strided((num_kv_heads, width, end - first), (width, 1, row), first * row)
        if end - first <= block:
            scores = torch.bmm(query, keys.float())
        else:
            scores = torch.cat([torch.bmm(query, part.float()) for part in keys.split(block, 2)], 2)
        weights = scores.softmax(2).to(stored.dtype).view(-1)
        if (shape := (first, num_heads, stored.shape)) not in segment.bags:
            heads, tokens = torch.arange(num_heads), torch.arange(first, end) + stored.shape[1]
            rows = tokens * num_kv_heads + heads[:, None] * num_kv_heads // num_heads
            segment.bags[shape] = rows.flatten(), heads * (end - first)
        table = stored.view(-1, width)
        outputs.append(
            torch.embedding_bag(table, *segment.bags[shape], False, 0, False, weights)[0]
        )
    return torch.stack(outputs)


def _attend_for_transformers(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    segments: Sequence[Segment] | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if segments is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    width, value_width = key.shape[3], value.shape[3]
    query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))
    if value_width != width:  # as in DeepSeek's latent attention
        wider = max(width, value_width)
        query, key, value = (pad(x, (0, wider - x.shape[2])) for x in (query, key, value))
    scale, window = kwargs.get("scaling") or width**-0.5, kwargs.get("sliding_window")
    output = attend(module.layer_idx, query, key, value, segments, scale, window)
    return output[None, ..., :value_width], None


AttentionInterface.register(_NAME, _attend_for_transformers)
AttentionMaskInterface.register(_NAME, sdpa_mask)


def use_packed_attention(model: PreTrainedModel) -> None:
    """Let the model take `segments=`, if it can. Called without them, it works as before."""
    config = model.config.get_text_config()
    if config.model_type in PACKED_FAMILIES and not getattr(config, "attn_logit_softcapping", None):
        model.set_attn_implementation(_NAME)


def is_packed(model: PreTrainedModel) -> bool:
    return bool(model.config.get_text_config()._attn_implementation == _NAME)
