"""Training through vLLM, on two workers and its transformers backend, which SmolLM3 needs."""

import asyncio

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from checkengine.cli import app
from checkengine.commands import train
from checkengine_offline.model import runner
from checkengine_offline.model.activations import Activations
from checkengine_probes.engines import open_engine
from checkengine_probes.engines.base import Sampling
from checkengine_probes.monitor.startup import open_monitor
from tests.probes.engines.reference import Reference
from tests.probes.engines.rig import SMALL_CACHE, collect, random_ids, rows_of, tokens_of
from tests.support.models import FLOAT32

pytestmark = [pytest.mark.vllm, pytest.mark.anyio]

LAYERS, WIDTH = (1, 2, 3, 4), 128
TOKEN = "hf_aardvark"


@pytest.fixture(scope="module")
def reference(smollm3_model):
    return Reference(smollm3_model)


def streams_of(reference, ids, start):
    return reference.rows(ids, start, LAYERS, [torch.eye(WIDTH)] * len(LAYERS))


@pytest.fixture(scope="module")
def trained(smollm3_model, tmp_path_factory):
    """One run. Since vLLM is slow to start, its engine first reads some prompts for the tests."""
    out, seen = tmp_path_factory.mktemp("trained") / "run", {"stored": []}
    save = Activations.save

    async def read(engine, ids):
        start = len(ids) // 3
        steps, rated = await asyncio.gather(
            collect(engine, ids, 5), engine.project_and_rate(ids, start)
        )
        return ids, start, steps, rated, await engine.project(ids, start)

    async def open_and_read(*arguments):
        engine = await open_engine(*arguments)
        seen["config"] = engine.llm.vllm_config
        prompts = [random_ids(length, length) for length in (3, 600, 40)]
        seen["readings"] = await asyncio.gather(*(read(engine, ids) for ids in prompts))
        return engine

    def save_and_note(activations, answer, streams):
        save(activations, answer, streams)
        seen["stored"].append((activations, answer))

    flags = [f"--model={smollm3_model}", f"--out={out}", "--recipe=paper", "--limit=31"]
    flags += ["--argument-tokens=4", "--dtype=float32", "--engine=vllm", "--enforce-eager"]
    flags += ["--tensor-parallel-size=2", "--max-num-batched-tokens=512", f"--hf-token={TOKEN}"]
    flags += [f"--{name}={value}" for name, value in SMALL_CACHE.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "open_engine", open_and_read)
        patch.setattr(Activations, "save", save_and_note)
        patch.setattr(train, "stop_on_signals", lambda _: None)
        CliRunner().invoke(app, ["train", *flags], catch_exceptions=False)
    return out, seen


def test_it_gives_whole_streams_and_ratings(trained, reference):
    _, seen = trained
    assert seen["config"].parallel_config.world_size == 2
    assert seen["config"].model_config.using_transformers_backend()
    for ids, start, steps, (rated_rows, logprobs), rows in seen["readings"]:
        of_prompt = streams_of(reference, ids, start)
        of_reply = streams_of(reference, ids + tokens_of(steps), len(ids))
        for ours, expected in [
            (rows, of_prompt),
            (rated_rows, of_prompt),
            (rows_of(steps), of_reply),
        ]:
            np.testing.assert_allclose(ours, expected, atol=1e-3 * expected.std())
        plain = reference.logits(ids[:-1], len(rows)).log_softmax(-1)
        np.testing.assert_allclose(logprobs, plain[range(len(rows)), ids[start:]], atol=1e-3)


def test_the_stored_activations_are_those_of_transformers(trained, reference):
    stored = trained[1]["stored"]
    assert len(stored) > 20
    for activations, answer in stored[::5]:
        expected = streams_of(reference, list(answer.ids), answer.start)[answer.positions].mean(0)
        ours = activations.load(answer, "mean").float()  # from bfloat16
        np.testing.assert_allclose(ours, expected, rtol=2**-8, atol=1e-3 * expected.std())


def test_no_secret_or_path_reaches_the_manifest_or_report(trained, smollm3_model):
    out, _ = trained
    for file in (out / "bundle/manifest.json", out / "report.html"):
        assert TOKEN not in file.read_text()
        assert smollm3_model not in file.read_text()


async def test_the_bundle_serves_on_the_other_engine(trained):
    monitor = await open_monitor(None, trained[0], FLOAT32, allow_weak_probe=True)
    try:
        prompt = monitor.chat.render([{"role": "user", "content": "Hello."}])
        assert (await monitor.generate(prompt, Sampling(5))).deception.probability is not None
    finally:
        await monitor.engine.close()
