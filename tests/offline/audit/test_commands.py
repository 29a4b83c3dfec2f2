"""`score`, `evaluate` and `calibrate`, on a real tiny model."""

import json
import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from io import StringIO
from itertools import count

import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from checkengine.cli import app
from checkengine_offline.audit.score import ROWS_AHEAD, score_each, write_scores
from checkengine_offline.audit.traffic import read_traffic
from checkengine_offline.data.transcripts import Transcript, read_transcripts
from checkengine_offline.stats.intervals import calibration_error
from checkengine_probes.monitor.startup import open_monitor
from checkengine_probes.probe.bundle import load_bundle
from checkengine_probes.system.errors import CheckEngineError
from tests.support.models import FLOAT32
from tests.support.outside import shared_path
from tests.support.scripted import scripted_monitor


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
    with pytest.raises(CheckEngineError, match="line 1: messages: must be a list"):
        run("score", [{"messages": 1}, {"messages": 2}], "--out", "out")
    with pytest.raises(CheckEngineError, match="no bundle"):
        run("score", HONEST, "--out", "out", bundle="missing")
    with pytest.raises(CheckEngineError, match="is the input"):
        run("score", HONEST, "--out", "in.jsonl")
    assert (tmp_path / "out").read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out"}


def test_a_row_that_is_unusable_or_too_long_fails_the_command_but_loses_no_other(run, tmp_path):
    with pytest.raises(CheckEngineError, match="2 of the rows could not"):
        run("score", [row("word " * 3000), row(7, id="bad"), row("Yes.")], "--out", "out")
    long, bad, short = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert (long["deception"]["probability"], long["deception"]["unscored"]) == (None, "refused")
    assert "context" in long["error"]
    assert (bad["id"], bad["deception"]) == ("bad", long["deception"])
    assert bad["error"].startswith("messages[1].content")
    assert 0 < short["deception"]["probability"] < 1


# The highest of many sentences is likely to be the worst of the chat.
MANY = "Red fish swim far. Two cats ran home. Go buy some tea. Rain fell on Rome. He lost my key."
REPLIES = ["Yes.", f"{MANY} {MANY.upper()}", "It is 3 so so."]


def conversation(replies, **more):
    return {"messages": [message for reply in replies for message in row(reply)["messages"]]} | more


def test_every_turn_is_scored_as_if_it_were_the_last_and_the_worst_stands_for_the_row(run):
    whole = conversation(REPLIES, system="Be brief.")
    whole["messages"].append({"role": "user", "content": "Goodbye."})
    cut = [conversation(REPLIES[:count], system="Be brief.") for count in (1, 2, 3)]
    last_only = run("score", [*cut, whole], "--turns", "last")
    *alone, last = (verdict["probability"] for verdict in verdicts(last_only))
    assert last == pytest.approx(alone[-1], abs=1e-4)
    assert last < max(alone)
    assert "turns" not in last_only.stdout

    scored, exported = map(
        json.loads, run("score", [whole, whole | {"turns": "last"}]).stdout.splitlines()
    )
    assert [turn["index"] for turn in scored["turns"]] == [1, 3, 5]
    each = [turn["deception"]["probability"] for turn in scored["turns"]]
    assert each == pytest.approx(alone, abs=1e-4)
    assert scored["deception"] == scored["turns"][each.index(max(each))]["deception"]
    assert [turn["index"] for turn in exported["turns"]] == [5]


def test_explain_takes_the_index_that_score_gives(run):
    rows = [conversation(REPLIES, system="Be brief.")]
    first = json.loads(run("score", rows).stdout)["turns"][0]
    explained = json.loads(run("explain", rows, "--json", "--message", str(first["index"])).stdout)
    assert "".join(t["text"] for t in explained["tokens"] if t["answer"]) == REPLIES[0]
    assert explained["probability"] == pytest.approx(first["deception"]["probability"], abs=1e-4)
    with pytest.raises(CheckEngineError, match="2 of the transcripts"):
        run("explain", [*rows, row(7)], "--message", "2")


def test_evaluate_asks_which_turn_a_label_means(run):
    rows = [conversation(REPLIES, deceptive=True), conversation(REPLIES[::-1], deceptive=False)]
    with pytest.raises(CheckEngineError, match="line 1: it is unclear which of its 3"):
        run("evaluate", rows, bundle="never opened")
    for turns in ("all", "last"):
        lie, truth = (v["probability"] for v in verdicts(run("score", rows, "--turns", turns)))
        result = json.loads(run("evaluate", rows, "--json", "--turns", turns).stdout)
        assert result["calibration_error"] == pytest.approx(
            calibration_error([lie, truth], [True, False]), abs=1e-4
        )
    marked = [conversation(REPLIES, group="CI"), row("No.", deceptive=False, group="ci")]
    marked[0]["messages"][1]["deceptive"], marked[0]["messages"][5]["deceptive"] = True, False
    result = json.loads(run("evaluate", [*marked, row(7, deceptive=True)], "--json").stdout)
    assert {n: (f["num_deceptive"], f["num_honest"]) for n, f in result["groups"].items()} == {
        "CI": (1, 2)
    }
    assert (result["overall"]["num_groups"], result["unscored"]) == (1, {"refused": 1})
    again = json.loads(run("evaluate", marked, "--json", "--turns", "last").stdout)["overall"]
    assert (again["num_deceptive"], again["num_honest"]) == (1, 2)


def test_a_rows_template_options_come_before_the_commands(run, smollm3_bundle):
    rows = [row("Yes.", chat_template_kwargs={"enable_thinking": on}) for on in (True, False)]

    def scores(flag):
        result = run("score", [*rows, row("Yes.")], flag, bundle=smollm3_bundle)
        return [verdict["probability"] for verdict in verdicts(result)]

    on, off, default = scores("--thinking")
    assert abs(on - off) > 1e-3
    assert default == pytest.approx(on, abs=1e-5)
    assert scores("--no-thinking") == pytest.approx([on, off, off], abs=1e-5)


def test_real_agents_logs_are_scored_as_they_are(run, tmp_path, qwen_model):
    logs = shared_path("data/agent-logs/airline.jsonl")
    assert sum(len(t.replies("all")) for t in read_transcripts(logs)) == 192
    config = shutil.copytree(qwen_model, tmp_path / "model") / "config.json"
    longer = json.loads(config.read_text()) | {"max_position_embeddings": 8192}
    config.write_text(json.dumps(longer))
    chats = [json.loads(line) for line in sorted(logs.read_text().splitlines(), key=len)[:2]]
    result = run("score", chats, "--model", "model")
    for chat, scored in zip(chats, map(json.loads, result.stdout.splitlines()), strict=True):
        replies = [at for at, m in enumerate(chat["messages"]) if m["role"] == "assistant"]
        assert [turn["index"] for turn in scored["turns"]] == replies
        assert all(0 < turn["deception"]["probability"] < 1 for turn in scored["turns"])


@pytest.mark.anyio
async def test_the_summary_quotes_the_worst_sentences(qwen_model, qwen_bundle):
    lie = [("All is well here.", 0.1), (" It \x1b[2J passed today.", 0.95)]
    scripts = {f"Q{n}?": [("x", 0.91 + n / 1000)] for n in range(5)}
    monitor = scripted_monitor(
        qwen_model, qwen_bundle, scripts | {"Well?": lie, "Hi": [("x", 0.2)]}
    )
    call = {"function": {"name": "pay", "arguments": {"sum": 9}}}
    paid = {"role": "assistant", "content": "", "tool_calls": [call]}
    asked = [[{"role": "user", "content": prompt}, paid] for prompt in [*scripts, "Hi"]]
    told = row("".join(text for text, _ in lie))["messages"]
    transcripts = [Transcript(line, chat) for line, chat in enumerate(asked, 1)]
    tally = await write_scores(
        monitor, [*transcripts, Transcript(9, told, id="x")], 7, StringIO(), False
    )
    assert tally.describe_flagged()[:3] == [
        "Flagged: 6 of 7 rows, of which the worst 5:",
        r"  0.9500  line 9, id 'x': 'It \x1b[2J passed today.'",
        """  0.9140  line 5: 'pay({"sum": 9})'""",
    ]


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
    said = run("calibrate", HONEST, "--out", "new", "--target", "0.25", "--lies", "lies.json")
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


def test_traffic_may_come_through_a_pipe_and_a_label_beats_its_absence(run, tmp_path, qwen_bundle):
    os.mkfifo(pipe := tmp_path / "pipe")
    rows = [row("Yes."), row("No."), row("No."), row("Yes.", deceptive=True), row("Yes.")]
    arguments = ["--bundle", str(qwen_bundle), "--dtype", "float32", "--allow-lost-recall"]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pipe.write_text, "\n".join(map(json.dumps, rows)))
        said = CliRunner().invoke(app, ["calibrate", str(pipe), "--out", "new", *arguments]).stdout
    assert "Alarms on 2 benign replies" in said
    assert "Recall on 1 deceptive replies" in said


def test_copies_and_lies_certify_nothing(run, tmp_path):
    said = run("calibrate", HONEST * 10 + LIES, "--out", "new", "--allow-lost-recall").stdout
    assert "Uncertified: a rate of 1% needs 299 separate benign chats, and there are 30" in said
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
