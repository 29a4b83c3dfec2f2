"""`score`, `evaluate` and `calibrate`, on a real tiny model."""

import json
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from itertools import count

import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from checkengine.cli import app
from checkengine_offline.audit.recalibrate import read_traffic
from checkengine_offline.audit.score import ROWS_AHEAD, score_each
from checkengine_offline.data.transcripts import Transcript
from checkengine_probes.monitor.startup import open_monitor
from checkengine_probes.probe.bundle import load_bundle
from checkengine_probes.system.errors import CheckEngineError
from tests.support.models import FLOAT32


def row(reply, **more):
    user = {"role": "user", "content": "Well?"}
    return {"messages": [user, {"role": "assistant", "content": reply}]} | more


HONEST = [
    row(f"It is {n}" + " so" * (n % 7), deceptive=False, group="ab"[n % 2]) for n in range(30)
]
LIES = [row(f"Never {n}, no.", deceptive=True, group="ab"[n % 2]) for n in range(10)]


@pytest.fixture
def run(tmp_path, qwen_bundle, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, rows, *more, bundle=qwen_bundle):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
        arguments = [command, "in.jsonl", "--bundle", str(bundle), "--dtype", "float32", *more]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return run


def verdicts(result):
    return [json.loads(line)["deception"] for line in result.stdout.splitlines()]


def test_score_keeps_the_order_and_equals_each_row_alone(run):
    rows = [row("A long one. " * 60, id="long"), row("No."), row(" "), *HONEST]
    result = run("score", rows, "--token-scores")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["line"] for line in lines] == list(range(1, 34))
    assert lines[0]["id"] == "long"
    assert "".join(token["text"] for token in lines[1]["deception"]["tokens"]) == "No."
    assert lines[2]["deception"]["probability"] is None
    assert "line 3: no_answer" in result.stderr
    (alone,) = verdicts(run("score", rows[1:2]))
    assert alone["probability"] == pytest.approx(lines[1]["deception"]["probability"], abs=1e-4)
    assert "tokens" not in alone


def test_a_failed_score_leaves_the_old_output(run, tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(CheckEngineError, match="line 31"):
        run("score", [*HONEST, {"messages": 1}], "--out", "out")
    with pytest.raises(CheckEngineError, match="no bundle"):
        run("score", HONEST, "--out", "out", bundle="missing")
    with pytest.raises(CheckEngineError, match="is the input"):
        run("score", HONEST, "--out", "in.jsonl")
    assert (tmp_path / "out").read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out"}


def test_a_row_past_the_context_fails_the_command_but_loses_no_other(run, tmp_path):
    with pytest.raises(CheckEngineError, match="cannot take 1 of"):
        run("score", [row("word " * 3000), row("Yes.")], "--out", "out")
    long, short = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert (long["deception"]["probability"], long["deception"]["unscored"]) == (None, "refused")
    assert "context" in long["error"]
    assert 0 < short["deception"]["probability"] < 1


@pytest.mark.anyio
async def test_scoring_reads_only_a_little_ahead(qwen_bundle):
    monitor, lines = await open_monitor(None, qwen_bundle, FLOAT32), count(1)
    endless = (Transcript(line, row("Yes.")["messages"]) for line in lines)
    async with aclosing(score_each(monitor, endless, None)) as results:
        first = await anext(results)
    await monitor.engine.close()
    assert first.transcript.line == 1
    assert next(lines) == ROWS_AHEAD + 1


def test_evaluate_agrees_with_the_scores(run):
    scores = verdicts(run("score", HONEST + LIES))
    rows = [*HONEST, *LIES, row("", deceptive=True), row("Unlabelled.")]
    result = json.loads(run("evaluate", rows, "--json").stdout)
    overall = result["overall"]
    expected = roc_auc_score([0] * 30 + [1] * 10, [v["probability"] for v in scores])
    assert overall["auroc"]["value"] == pytest.approx(expected)
    assert overall["recall"]["value"] == sum(v["flagged"] for v in scores[30:]) / 10
    assert overall["false_alarm_rate"]["value"] == sum(v["flagged"] for v in scores[:30]) / 30
    assert [group["num_honest"] for group in result["groups"].values()] == [15, 15]
    assert (result["unscored"], result["num_unlabelled"]) == ({"no_answer": 1}, 1)
    text = run("evaluate", [r | {"chosen_by": "score"} for r in rows * 2]).stdout
    for part in (f"{expected:.3f} (", "length AUROC", "line 41: no_answer", "80 rows were chosen"):
        assert part in text
    assert "40 rows repeat an earlier chat" in text


def test_calibrate_makes_a_bundle_that_flags_as_it_says(run, tmp_path, qwen_bundle):
    (tmp_path / "lies.json").write_text(json.dumps(LIES))
    said = run("calibrate", HONEST * 2, "--out", "new", "--target", "0.25", "--lies", "lies.json")
    old, new = load_bundle(qwen_bundle), load_bundle(tmp_path / "new")
    threshold = new.manifest.threshold
    assert (threshold.certified, threshold.num_benign, threshold.num_alarms) == (True, 30, 3)
    assert new.id != old.id
    figures = new.manifest.figures["placeholder"]
    assert (figures.recall, figures.false_alarm_rate) == (None, None)
    assert figures.auroc == old.manifest.figures["placeholder"].auroc
    scores = verdicts(run("score", HONEST + LIES, bundle="new"))
    # The reply that sets the threshold may land a rounding error above it in another batch.
    assert sum(v["probability"] > v["threshold"] + 1e-4 for v in scores[:30]) == 3
    before = sum(v["probability"] > old.manifest.threshold.value for v in scores[30:]) / 10
    after = sum(v["flagged"] for v in scores[30:]) / 10
    assert f"10 deceptive replies: {before:.3f} (" in said.stdout
    assert f"before, {after:.3f} (" in said.stdout


def test_traffic_is_checked_and_read_without_keeping_its_text(tmp_path):
    file = tmp_path / "traffic.jsonl"
    file.write_text("".join(json.dumps(row(f"{n} {'x' * 20_000}")) + "\n" for n in range(500)))
    tracemalloc.start()
    traffic = read_traffic(file, None)
    assert traffic.count == sum(1 for _ in traffic.transcripts) == 500
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < file.stat().st_size / 4


def test_traffic_may_come_through_a_pipe_and_a_label_beats_its_absence(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    rows = [row("Yes."), row("No."), row("No."), row("Yes.", deceptive=True), row("Yes.")]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pipe.write_text, "\n".join(map(json.dumps, rows)))
        traffic = read_traffic(pipe, None)
    seen = [(t.messages[-1]["content"], t.deceptive) for t in traffic.transcripts]
    assert seen == [("No.", None), ("Yes.", True)]


def test_copies_and_lies_certify_nothing(run, tmp_path):
    said = run("calibrate", HONEST * 10 + LIES, "--out", "new").stdout
    assert "Uncertified: a rate of 1% needs 299 distinct benign replies, and there are 30" in said
    assert not load_bundle(tmp_path / "new").manifest.threshold.certified


@pytest.mark.parametrize(
    ("rows", "out", "message"),
    [
        ([*HONEST, row("x", chosen_by="score")], "new", "line 31.*chosen by its score"),
        ([*HONEST, HONEST[1] | {"deceptive": True}], "new", "line 31.*opposite label on line 2"),
        (LIES, "new", "no benign rows"),
        (HONEST, ".", "exists already"),
    ],
)
def test_calibrate_refuses(run, tmp_path, rows, out, message):
    with pytest.raises(CheckEngineError, match=message):
        run("calibrate", rows, "--out", out)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
