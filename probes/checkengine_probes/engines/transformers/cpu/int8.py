"""A linear layer with 8-bit weights, multiplied by oneDNN's integer kernels."""

import torch
from torch import Tensor
from torch.nn.functional import silu
from transformers import PreTrainedModel

from checkengine_probes.engines.transformers.attention import is_packed
from checkengine_probes.engines.transformers.cpu.prepack import PackedLinear, swap_linears
from checkengine_probes.model.load import has_bfloat16
from checkengine_probes.system.errors import CheckEngineError

# A few activations are thousands of times the rest, so 8 bits would round most to zero. Each
# becomes two digits instead. A digit has 7 bits, since without VNNI wider ones overflow.
_DIGIT_BITS = 7
_BASE = 2**_DIGIT_BITS
_ZERO = _BASE // 2  # the digit that stands for 0
_LARGEST = (_ZERO - 1) * _BASE
_OFFSET = torch.tensor([[_ZERO * _BASE + _ZERO + 0.5]])  # the half makes truncation round
_SHIFTS = torch.tensor([_DIGIT_BITS, 0], dtype=torch.int16).view(2, 1, 1)
_TINY = 1e-20
_ROWS_AT_ONCE = 256  # of a weight, while it is rounded in float32


class Int8Linear(PackedLinear):
    """Each output's weights share a scale, as do each token's activations."""

    def pack(self, weight: Tensor) -> Tensor:
        self.scales = _peaks(weight)[:, 0] / 127
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        blocks = zip(weight.split(_ROWS_AT_ONCE), self.scales.split(_ROWS_AT_ONCE), strict=True)
        rounded = torch.cat([(rows / scale[:, None]).round_().char() for rows, scale in blocks])
        packed: Tensor = torch.ops.onednn.qlinear_prepack(rounded, None)
        return packed

    def unpack(self) -> Tensor:
        return self.packed.to_dense().T * self.scales[:, None]

    def product(self, x: Tensor, activation: str = "none") -> Tensor:
        rows = x.flatten(0, -2)
        steps = _peaks(rows).div_(_LARGEST)
        digits = (torch.addcdiv(_OFFSET, rows, steps).short() >> _SHIFTS).bitwise_and_(_BASE - 1)
        high, low = torch.ops.onednn.qlinear_pointwise.default(
            *(digits.byte(), 1.0, _ZERO),
            *(self.packed, self.scales, self.zero_points, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        result: Tensor = low.add_(high, alpha=_BASE).mul_(steps)
        if self.bias is not None:
            result += self.bias
        if activation == "swish":
            silu(result, inplace=True)
        return result.to(x.dtype).view(*x.shape[:-1], -1)


def _peaks(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True).float().clamp_(min=_TINY)


def quantise(model: PreTrainedModel) -> None:
    """Round each plain `Linear` of a model in bfloat16. The rest runs as the CPU does best."""
    if not is_packed(model):
        name = model.config.model_type
        raise CheckEngineError(f"--dtype int8 is for packed architectures, and {name} is not one.")
    swap_linears(model, Int8Linear)
    if not has_bfloat16(model.device):
        model.float()
