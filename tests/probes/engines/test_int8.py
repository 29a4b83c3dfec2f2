"""Weights in 8 bits: the product itself, whole models, and what is refused."""

import os
import platform
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.engines.transformers.cpu.int8 import Int8Linear
from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.model.load import choose_dtype
from checkengine_probes.system.errors import CheckEngineError
from tests.probes.engines.reference import Reference
from tests.probes.engines.test_architectures import (
    PLAIN,
    SETTINGS,
    STREAMS,
    drift_in_a_batch,
    save_model,
)

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU"),
]
INT8 = EngineOptions(dtype="int8", device="cpu")


def exact_layer():
    """Its weights lose nothing to rounding, so any error is the activations'."""
    torch.manual_seed(0)
    linear = torch.nn.Linear(96, 40).requires_grad_(False)
    linear.weight.copy_(torch.randint(-127, 128, (40, 96)))
    linear.weight[:, :2] = 127
    linear.weight.mul_(2.0 ** torch.randint(-9, 0, (40, 1)))
    return linear


@given(st.integers(1, 40), st.sampled_from([0, 1e-6, 1, 1e4]), st.floats(1, 3000))
def test_activations_keep_their_precision_beside_a_huge_one(num_rows, scale, outlier):
    linear = exact_layer()
    x = torch.randn(1, num_rows, 96) * scale
    x[..., :2] = outlier * scale
    half_step = x.abs().amax(2, keepdim=True) / 16_000
    error = (Int8Linear(linear)(x) - linear(x)).abs()
    assert (error <= half_step * linear.weight.abs().sum(1) + 1e-6).all()


def test_the_product_does_not_overflow_without_vnni():
    check = (
        "import torch; from checkengine_probes.engines.transformers.cpu.int8 import Int8Linear;"
        "layer = torch.nn.Linear(64, 16, bias=False).requires_grad_(False); layer.weight.fill_(1);"
        "print(round(float(Int8Linear(layer)(torch.ones(4, 64))[0, 0]), 2))"
    )
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.check_output([sys.executable, "-c", check], env=env).strip() == b"64.0"


def test_saliency_gets_the_gradient_of_the_rounded_weights():
    linear, x = exact_layer(), torch.ones(1, 3, 96, requires_grad=True)
    [ours], [theirs] = (torch.autograd.grad(f(x).sum(), x) for f in (Int8Linear(linear), linear))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("family", ["smollm3", "qwen2", "qwen3", "phi3"])
async def test_a_model_in_8_bits_stays_near_the_reference(tmp_path, family):
    save_model(tmp_path, family, **SETTINGS.get(family, {}))
    engine = await open_engine(Checkpoint("tiny", tmp_path), STREAMS, INT8)
    try:
        assert (await drift_in_a_batch(engine, Reference(tmp_path))).mean() < 0.05
        assert engine.dtype == "int8"
        assert not any(isinstance(module, torch.nn.Linear) for module in engine.model.modules())
    finally:
        await engine.close()


async def test_other_devices_and_architectures_are_refused(tmp_path):
    with pytest.raises(CheckEngineError, match="needs an x86-64 CPU"):
        choose_dtype(torch.device("cuda"), "int8")
    save_model(tmp_path, "gemma2", **PLAIN["gemma2"])
    with pytest.raises(CheckEngineError, match="gemma2 is not one"):
        await open_engine(Checkpoint("tiny", tmp_path), STREAMS, INT8)
