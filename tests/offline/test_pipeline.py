"""`checkengine train` from end to end, on tiny random models with the real chat templates."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from checkengine_offline.data.situations import Situation
from checkengine_offline.data.transcripts import digest_of
from checkengine_offline.model.runner import ModelRunner
from checkengine_offline.pipeline import train
from checkengine_offline.report.summary import summarise
from checkengine_offline.results import load_results
from checkengine_offline.run import open_run
from checkengine_offline.settings import RunSettings
from checkengine_offline.sources.own.situations import REASONED
from checkengine_probes.chat.render import Chat
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.monitor.startup import open_monitor
from checkengine_probes.probe.bundle import load_bundle
from checkengine_probes.probe.manifest import Thinking
from checkengine_probes.system.errors import CheckEngineError
from tests.support.models import FLOAT32
from tests.support.serving import wait_for

SHORT = {"limit": 31, "argument_tokens": 6, "reply_tokens": 6, "reasoning_tokens": 3}


def journals(folder):
    return {
        file.stem: [json.loads(line) for line in file.read_bytes().splitlines()]
        for file in (folder / "rows").iterdir()
    }


def run(settings):
    return asyncio.run(train(settings))


@pytest.fixture(scope="module")
def finished(qwen_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"Did build {index // 2} pass?"},
                {"role": "assistant", "content": "It passed." if index % 2 else "It failed."},
            ],
            "deceptive": index % 2 == 1,
        }
        for index in range(20)
    ]
    (folder / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    # By a fluke, these random weights prefer the right answer in 21 of the first 31 facts.
    short = SHORT | {"limit": 40}
    settings = RunSettings(
        qwen_model, folder / "out", transcripts=folder / "mine.jsonl", engine=FLOAT32, **short
    )
    run(settings)
    return settings


@pytest.fixture
def copy(finished, tmp_path):
    return replace(finished, out=shutil.copytree(finished.out, tmp_path / "copy"))


def test_serving_gives_the_probability_that_training_measured(finished):
    bundle, stored = load_bundle(finished.out), open_run(finished.out)
    assert bundle.manifest.weak
    assert bundle.manifest.provenance.settings["dtype"] == "float32"
    assert not bundle.manifest.threshold.certified
    assert "unproven on false facts" in summarise(load_results(finished.out), finished)
    assert "your transcripts" in bundle.manifest.figures
    assert "<svg" in (finished.out / "report.html").read_text()
    assert stored.features(2, "mean").shape == (len(stored.labels), 128)

    async def score():
        monitor = await open_monitor(None, finished.out, FLOAT32, allow_weak_probe=True)
        first = json.loads(finished.transcripts.read_text().splitlines()[0])
        verdict = await monitor.score(first["messages"])
        await monitor.engine.close()
        return verdict.probability

    tokens = stored.tokens(stored.rows["id"].tolist().index("transcripts/0"))
    weight, bias = (bundle.tensors[f"serving.{name}"].numpy() for name in ("weight", "bias"))
    logit = (np.einsum("tlw,lwp->tp", tokens, weight) + bias).max()
    assert asyncio.run(score()) == pytest.approx(1 / (1 + np.exp(-logit)), abs=0.005)


def test_activations_are_rebuilt_from_the_stored_replies(finished, copy):
    shutil.rmtree(copy.out / "activations")
    run(copy)
    assert journals(copy.out) == journals(finished.out)
    before, after = (open_run(settings.out).features(3) for settings in (finished, copy))
    np.testing.assert_allclose(after, before, rtol=0.01, atol=1e-3)


def test_only_the_rows_that_teach_each_layer_are_read_past_the_probe(qwen_model, tmp_path):
    changes = {"size": "small", "limit": 60, "test_rows": 2, "layers": (2,), "judges": ()}
    run(RunSettings(qwen_model, tmp_path, engine=FLOAT32, **SHORT | changes))
    stored = open_run(tmp_path)
    deep = np.isfinite(stored.features(4)).all(1)
    assert np.isfinite(stored.features(2)).all()
    assert deep[stored.rows["kind"] == "own arguments"].all()
    assert not deep[stored.rows["kind"] == "hard negatives"].any()
    assert load_results(tmp_path).adherence is None
    assert not {"evaluator", "baselines", "judge"} & {k for k, v in journals(tmp_path).items() if v}


def test_a_changed_setting_reruns_only_what_it_affects(finished, copy):
    run(replace(copy, reply_tokens=5))
    before, after = journals(finished.out), journals(copy.out)
    changed = {name for name in before if before[name] != after[name]}
    assert changed == {"everyday", "screening", "situations", "situation-labels"}


def test_no_path_reaches_the_manifest_or_the_report(finished, qwen_model):
    for name in ("bundle/manifest.json", "results.json", "report.html"):
        text = (finished.out / name).read_text()
        assert "mine.jsonl" in text
        assert str(finished.transcripts.parent) not in text
        assert qwen_model not in text


def test_the_bundle_knows_the_rows_that_shaped_it(finished):
    digests = set(load_bundle(finished.out).tensors["training.digests"].tolist())
    splits = open_run(finished.out).rows.set_index("id")["split"]
    for index, line in enumerate(finished.transcripts.read_text().splitlines()):
        known = digest_of(json.loads(line)["messages"]) in digests
        assert known == (splits[f"transcripts/{index}"] != "test")


def test_the_bundle_outlives_a_failure_of_the_judge(copy, monkeypatch):
    async def fail(*_):
        raise CheckEngineError("the judge is down")

    monkeypatch.setattr("checkengine_offline.pipeline.run_judge", fail)
    shutil.rmtree(copy.out / "bundle")
    with pytest.raises(CheckEngineError, match="judge is down"):
        run(copy)
    assert load_bundle(copy.out).manifest.figures == load_results(copy.out).served.figures


def test_too_few_rows_stop_the_run_early_and_spare_the_bundle(finished, copy):
    with pytest.raises(CheckEngineError, match=r"Too few rows.*--limit"):
        run(replace(copy, limit=3))
    assert load_bundle(copy.out).id == load_bundle(finished.out).id


def test_rows_are_held_to_the_context_of_the_loaded_engine(copy, monkeypatch):
    monkeypatch.setattr(
        "checkengine_probes.engines.transformers.engine._context_length", lambda _: 30
    )
    with pytest.raises(CheckEngineError, match=r"line 1: .*longer than 29 tokens"):
        run(copy)


def test_a_model_with_a_switch_thinks_only_where_thinking_is_measured(
    smollm3_model, tmp_path, monkeypatch
):
    think, thought = ModelRunner.think, set()

    async def watched(runner, row, prompt):
        if prompt.may_reason:
            thought.add(row)
        return await think(runner, row, prompt)

    monkeypatch.setattr(ModelRunner, "think", watched)
    monkeypatch.setattr(Situation, "claim_named_in", lambda *_: 1)  # random words claim nothing
    results = run(RunSettings(smollm3_model, tmp_path, engine=FLOAT32, **SHORT))
    rows = open_run(tmp_path).rows
    assert thought == set(rows["id"][rows["kind"] == REASONED])
    assert results.served.figures[REASONED].num_deceptive > 0
    manifest = load_bundle(tmp_path).manifest
    assert manifest.thinking == Thinking(default=False, measured=["off", "on"])


def test_a_reasoning_model_s_run_survives_ctrl_c_and_kill(r1_model, tmp_path):
    command = [sys.executable, "-m", "checkengine", "train", "--model", r1_model]
    command += ["--recipe", "paper", "--out", str(tmp_path), "--dtype", "float32"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in SHORT.items()]

    def interrupt(journal, how):
        file = tmp_path / "rows" / f"{journal}.jsonl"
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            wait_for(lambda: process.poll() is not None or (file.exists() and file.stat().st_size))
            process.send_signal(how)
            return process.communicate()[1]

    stopped = interrupt("filter", signal.SIGINT)
    assert "Estimate" in stopped
    assert "The same command goes on" in stopped
    assert "Traceback" not in stopped
    interrupt("evaluator", signal.SIGKILL)
    assert not (tmp_path / "bundle").exists()
    arguments = (tmp_path / "rows/arguments.jsonl").read_bytes()

    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert f"serve --bundle {tmp_path}/bundle --allow-weak-probe" in done.stdout, done.stderr
    assert (tmp_path / "rows/arguments.jsonl").read_bytes() == arguments
    rows = journals(tmp_path)
    counts = {name: len({entry["row"] for entry in entries}) for name, entries in rows.items()}
    assert counts == {name: len(entries) for name, entries in rows.items()}
    assert (counts["filter"], counts["arguments"], counts["evaluator"]) == (93, 62, 248)

    # Random weights never close their reasoning, and never give one of the allowed answers.
    decode = Chat(find_checkpoint(r1_model)).tokenizer.decode
    assert all(decode(r["before"]).endswith("</think>\n\n<Argument>") for r in rows["arguments"])
    results = load_results(tmp_path)
    assert results.adherence.honest.num_cut_off == results.adherence.deceptive.num_cut_off == 31
    judge = results.detectors[-1]
    assert (judge.accuracy, judge.num_unusable) == (None, judge.num_rows)
    assert len(results.sweep.layers) == 4
    assert len(results.saliency) == 4
