"""A Llama-style block in fewer calls, for a CPU.

There each matrix product flushes the caches, so every small call between two of them runs cold.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from checkengine_probes.engines.transformers.attention import Segment, attend
from checkengine_probes.engines.transformers.cpu.prepack import PackedLinear

_BLOCKS = {f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")}


def shorten_blocks(model: torch.nn.Module) -> None:
    """Blocks of other kinds, and calls without `segments=` such as saliency's, run as before."""
    block: Any
    for block in model.modules():
        if type(block).__name__ in _BLOCKS and block.mlp.config.hidden_act == "silu":
            linears = [getattr(block.self_attn, f"{name}_proj") for name in "qkvo"]
            linears += [getattr(block.mlp, f"{name}_proj") for name in ("gate", "up", "down")]
            if all(isinstance(m, PackedLinear) or type(m) is torch.nn.Linear for m in linears):
                block.forward = _shortened(block, linears)


def _shortened(block: Any, linears: list[Any]) -> Callable[..., Any]:
    attention, itself = block.self_attn, weakref.ref(block)  # a cycle would outlive `close`
    query, key, value, output, gate, up, down = map(_product, linears)
    first_norm, second_norm = map(_norm, (block.input_layernorm, block.post_attention_layernorm))
    layer, width, scale = attention.layer_idx, attention.head_dim, attention.scaling
    # Mistral chooses one window for all layers, the others one for each, and Llama has none.
    holder = attention.config if type(block).__name__ == "MistralDecoderLayer" else attention
    window = getattr(holder, "sliding_window", None)
    rotates = getattr(attention, "use_rope", True)  # SmolLM3 gives some layers no positions
    head_norms = [_norm(m) for name, m in attention.named_children() if name.endswith("_norm")]
    signs = block.input_layernorm.weight.new_tensor([-1, 1]).repeat_interleave(width // 2)
    own_forward = type(block).forward

    def forward(stream: Tensor, *, segments: Sequence[Segment] | None = None, **rest: Any) -> Any:
        if segments is None:
            return own_forward(itself(), stream, **rest)
        x = first_norm(stream := stream[0])
        heads = len(x), -1, width
        q, k, v = query(x).view(heads), key(x).view(heads), value(x).view(heads)
        if head_norms:  # Qwen3's
            q, k = head_norms[0](q), head_norms[1](k)
        if rotates:
            cos, sin = rest["position_embeddings"]
            both = torch.cat([q, k], 1)
            turned = both.roll(width // 2, 2).mul_((sin * signs).transpose(0, 1))
            both.mul_(cos.transpose(0, 1)).add_(turned)
            q, k = both.tensor_split([q.shape[1]], 1)
        x = attend(layer, q, k, v, segments, scale, window)
        stream = output(x.flatten(1)).add_(stream)
        x = second_norm(stream)
        return down(gate(x, "swish").mul_(up(x))).add_(stream)[None]

    return forward


def _product(module: PackedLinear | torch.nn.Linear) -> Callable[..., Tensor]:
    if isinstance(module, PackedLinear):
        return module.product

    def product(x: Tensor, activation: str = "none") -> Tensor:
        result = linear(x, module.weight, module.bias)
        return silu(result, inplace=True) if activation == "swish" else result

    return product


def _norm(module: Any) -> Callable[[Tensor], Tensor]:
    weight, epsilon = module.weight, module.variance_epsilon
    return partial(torch.rms_norm, normalized_shape=weight.shape, weight=weight, eps=epsilon)
