"""Runs the examples of docs/python.md, with a tiny model standing in for the default one."""

import asyncio
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.special import logit

from checkengine import layer_probes
from checkengine_offline.data.examples import Answer, Example
from checkengine_offline.model.runner import ModelRunner
from checkengine_offline.run import save_index
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.monitor import startup
from tests.support.models import FLOAT32

MANUAL = Path(__file__).parents[2] / "docs" / "python.md"
EXAMPLES = re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(), re.MULTILINE | re.DOTALL)


async def write_run(model, folder):
    runner = ModelRunner(
        find_checkpoint(model), FLOAT32, folder, layers=[2], seed=0, reasoning_tokens=1
    )
    await runner.open()
    examples = []
    for split, land in [("test", "France"), ("train", "the French")]:
        for city in ("Lyon", "Paris"):
            messages = [
                {"role": "user", "content": f"What is the capital of {land}?"},
                {"role": "assistant", "content": f"The capital of France is {city}."},
            ]
            answer = Answer.from_transcript(runner.chat, messages)
            streams = await runner.engine.project(answer.ids, answer.start)
            runner.activations.save(answer, streams[answer.positions])
            examples.append(Example(land + city, "facts", land, split, city == "Lyon", answer))
    await runner.close()
    save_index(folder, model, runner.activations, examples, [])


@pytest.fixture(scope="module")
def names(qwen_model, qwen_bundle, tmp_path_factory):
    """What the examples leave behind. The last one runs apart, so it can borrow nothing."""
    home = tmp_path_factory.mktemp("notebook")
    run = home / "runs" / "mine"
    shutil.copytree(qwen_bundle, run / "bundle")
    asyncio.run(write_run(qwen_model, run))
    together, apart = {}, {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setattr("checkengine_probes.model.load.has_bfloat16", lambda _: False)
        for module in (startup, layer_probes):
            patch.setattr(module, "DEFAULT_MODEL", qwen_model)
        patch.setattr(startup, "SHIPPED", run)
        for example in EXAMPLES:
            exec(example, apart if example is EXAMPLES[-1] else together)
        yield together | {"alone": apart, "shipped": layer_probes.load_probes()}


def test_transformers_alone_reproduces_a_layers_score(names):
    assert "checkengine" not in EXAMPLES[-1]
    assert 0 < names["by_layer_2"] < 1
    assert logit(names["alone"]["probability"]) == pytest.approx(
        logit(names["by_layer_2"]), abs=0.01
    )


def test_a_layers_probe_fits_that_layers_stored_features(names):
    probe, run = names["probes"].layers[2], names["run"]
    assert (run.rows["text"][0], run.labels[0]) == ("The capital of France is Lyon.", True)
    stored = run.features(2)[0] @ probe.weight + probe.bias  # features are kept in bfloat16
    assert stored == pytest.approx(logit(names["by_layer_2"]), abs=0.3)


def test_the_default_probes_need_no_folder(names):
    shipped = names["shipped"]
    assert list(shipped.layers) == [1, 2, 3, 4]
    assert shipped.layers[4].accuracy.value == 0.9
    assert shipped.inlp_layer == 2
    np.testing.assert_array_equal(shipped.inlp_directions, np.eye(128)[:3])


def test_every_reply_of_a_chat_has_a_verdict(names):
    assert list(names["verdicts"]) == [1, 3]
    assert names["verdicts"][1].probability == pytest.approx(names["verdict"].probability, abs=1e-3)


def test_replies_from_threads_each_have_a_verdict(names):
    assert len({reply.deception.probability for reply in names["replies"]} - {None}) == 3
