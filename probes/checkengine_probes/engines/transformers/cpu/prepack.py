"""Lays weights out once for oneDNN, which otherwise repacks them at every step on a CPU."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from checkengine_probes.engines.transformers.cpu.allocator import page_releaser
from checkengine_probes.model.load import has_bfloat16

# oneDNN compiles a kernel for each number of rows, and by default keeps 1,024 of 0.7 MB each.
_KERNELS_KEPT = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "256"}


class PackedLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.packed = self.pack(linear.weight)
        self.bias = linear.bias

    def pack(self, weight: Tensor) -> Tensor:
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        return packed

    def unpack(self) -> Tensor:
        return self.packed.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        differentiable: Callable[..., Tensor] = _Differentiable.apply
        return differentiable(x, self) if x.requires_grad else self.product(x)

    def product(self, x: Tensor, activation: str = "none") -> Tensor:
        """It has no gradient. `activation` is oneDNN's name for one."""
        linear = torch.ops.mkldnn._linear_pointwise.default
        result: Tensor = linear(x, self.packed, self.bias, activation, [], "")
        return result


class _Differentiable(torch.autograd.Function):
    """The packed product has no backward pass of its own, and saliency needs one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: PackedLinear) -> Tensor:
        ctx.linear = linear
        return linear.product(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] @ ctx.linear.unpack().to(gradients[0].dtype), None


def prepack(model: torch.nn.Module) -> None:
    """Swap each plain `Linear` for a packed one, if the CPU computes in the model's dtype."""
    cpu = torch.device("cpu")
    native = {torch.float32, torch.bfloat16} if has_bfloat16(cpu) else {torch.float32}
    if not torch.backends.mkldnn.is_available():
        return
    if any(p.device != cpu or p.dtype not in native for p in model.parameters()):
        return
    swap_linears(model, PackedLinear)


def swap_linears(model: torch.nn.Module, kind: type[PackedLinear]) -> None:
    for variable, value in _KERNELS_KEPT.items():
        os.environ.setdefault(variable, value)
    release_pages = page_releaser()
    for name in [name for name, m in model.named_modules() if type(m) is torch.nn.Linear]:
        linear = model.get_submodule(name)
        assert isinstance(linear, torch.nn.Linear)
        model.set_submodule(name, kind(linear))
        release_pages(linear.weight)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # lets go of the mapped checkpoint
