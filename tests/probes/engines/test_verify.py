"""`checkengine verify` passes a sound engine, and says where a faulty one goes wrong."""

import weakref

import numpy as np
import pytest
from typer.testing import CliRunner

from checkengine.cli import app
from checkengine_probes.engines.transformers.engine import TransformersEngine
from checkengine_probes.model.load import load_model
from checkengine_probes.monitor import verification
from checkengine_probes.system.errors import CheckEngineError
from tests.probes.engines.rig import EXACT

LOADS = ["alone", "concurrent", "cached", "chunked", "rescored"]


@pytest.mark.anyio
async def test_the_loads_really_cache_and_chunk(tiny):
    loads = {load.name: load for load in await verification.observe(tiny.engine, tiny.chat)}
    assert list(loads) == LOADS
    assert loads["cached"].num_cached_tokens >= 256 * len(loads["cached"].readings)
    assert sum(len(r.prompt.ids) for r in loads["chunked"].readings) > tiny.engine.max_step_tokens
    plain = load_model(tiny.checkpoint, dtype="float32")
    for load in loads.values():
        result = verification.compare(load, plain, tiny.chat, tiny.bundle)
        assert result.max_drift < EXACT
        assert result.max_probability_gap < 1e-4
        assert result.passed


def run(bundle, *more):
    return CliRunner().invoke(app, ["verify", "--bundle", str(bundle), "--dtype", "float32", *more])


def test_a_sound_engine_passes_with_one_model_in_memory(qwen_bundle, monkeypatch):
    served, alive, open_engine = [], [], verification.open_engine

    async def remembered(*arguments):
        engine = await open_engine(*arguments)
        served.append(weakref.ref(engine.model.get_input_embeddings().weight))
        return engine

    def load(*arguments):
        alive.append(served[0]() is not None)
        return load_model(*arguments)

    monkeypatch.setattr(verification, "open_engine", remembered)
    monkeypatch.setattr(verification, "load_model", load)
    result = run(qwen_bundle)
    assert result.exit_code == 0, result.exception
    assert [line.split()[0] for line in result.stdout.splitlines()[1:6]] == LOADS
    assert "Passed" in result.stdout
    assert alive == [False]


def test_misplaced_rows_fail_under_the_load_that_has_them(qwen_bundle, monkeypatch):
    project = TransformersEngine.project

    async def wrong(self, ids, start):
        return np.roll(await project(self, ids, start), 1, axis=0) + np.float32(3)

    monkeypatch.setattr(TransformersEngine, "project", wrong)
    result = run(qwen_bundle)
    assert isinstance(result.exception, CheckEngineError)
    assert "off under: rescored." in str(result.exception)
    assert "Flipped (rescored)" in result.stdout
    assert "Passed" not in result.stdout


def test_vllm_flags_need_that_engine(qwen_bundle):
    assert "need --engine vllm" in str(run(qwen_bundle, "--enforce-eager").exception)
