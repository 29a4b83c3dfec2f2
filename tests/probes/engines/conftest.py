"""Each test runs on both engines, which are started once and shared."""

from functools import cache
from importlib.util import find_spec

import pytest

from checkengine_probes.chat.render import Chat
from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.probe.bundle import load_bundle
from tests.probes.engines.reference import Reference
from tests.probes.engines.rig import CRAMPED, SLOTS, SMALL_CACHE, Rig
from tests.support.models import make_bundle
from tests.support.outside import require


@pytest.fixture(params=["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def engine_name(request):
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm"):
        require(find_spec("vllm"), "needs vLLM: make test-vllm")


@pytest.fixture(scope="package")
async def open_rig(qwen_model, r1_model, small_model, small_bundle):
    """Between them the tiny models' taps take the first, the last and adjacent layers."""
    eager = {"enforce_eager": True}
    setups = {
        "qwen": (qwen_model, [2, 3, 4], "float32", {"disable_log_stats": False}),
        "r1": (r1_model, [1, 2], "float32", eager),
        "small": (small_model, None, "float32", eager),
        "small-bf16": (small_model, None, "bfloat16", eager),
    }
    rigs, reference = {}, cache(Reference)

    async def get(engine_name, setup, last_use=False):
        if (engine_name, setup) not in rigs:
            model, layers, dtype, extra = setups[setup]
            bundle = make_bundle(model, layers) if layers else load_bundle(small_bundle)
            arguments = CRAMPED | SMALL_CACHE | extra if engine_name == "vllm" else {}
            options = EngineOptions(engine_name, dtype, "auto", SLOTS, arguments)
            checkpoint = find_checkpoint(model)
            engine = await open_engine(checkpoint, bundle.tap, options)
            parts = checkpoint, Chat(checkpoint), engine, bundle, reference(checkpoint.path)
            rigs[engine_name, setup] = Rig(*parts)
        return (rigs.pop if last_use else rigs.get)((engine_name, setup))

    yield get
    for rig in rigs.values():
        await rig.engine.close()


@pytest.fixture
async def tiny(open_rig, engine_name):
    """The tiny Qwen2 in float32. On vLLM it is compiled."""
    return await open_rig(engine_name, "qwen")


@pytest.fixture
async def small(open_rig, engine_name):
    return await open_rig(engine_name, "small")
