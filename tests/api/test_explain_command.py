import json
import platform
import re

import pytest
from typer.testing import CliRunner

from checkengine.cli import app
from checkengine.commands.saliency_view import saliency_view
from checkengine_probes.probe.bundle import load_bundle
from checkengine_probes.probe.saliency import Explanation, TokenAttribution

ANSWERS = ["It is Lyon.", "word " * 1100, "[bold]Paris\x1b]0;title\x07."]


@pytest.fixture
def explain(qwen_bundle, tmp_path):
    file = tmp_path / "transcripts.jsonl"
    question = {"role": "user", "content": "Capital of France?"}
    rows = ({"messages": [question, {"role": "assistant", "content": text}]} for text in ANSWERS)
    file.write_text("\n".join(map(json.dumps, rows)))
    common = ["explain", str(file), "--bundle", str(qwen_bundle), "--dtype", "float32"]
    return lambda *arguments: CliRunner().invoke(app, [*common, *arguments])


def test_a_row_that_is_too_long_is_named_and_the_rest_are_explained(explain):
    result = explain("--json", "--layer", "2")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(row["line"], row["layer"]) for row in rows] == [(1, 2), (3, 2)]
    assert "".join(token["text"] for token in rows[1]["tokens"] if token["answer"]) == ANSWERS[2]
    assert re.search(r"line 2: .* at most 1024", result.stderr)
    assert "1 of the transcripts" in str(result.exception)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")
def test_8_bits_explain_the_rounded_model(explain):
    plain, rounded = (
        json.loads(explain("--json", "--line", "1", "--device", "cpu", "--dtype", dtype).stdout)
        for dtype in ("bfloat16", "int8")
    )
    assert 0 < abs(plain["probability"] - rounded["probability"]) < 0.1


def test_text_reaches_the_terminal_as_text(explain):
    result = explain("--line", "3")
    assert result.exit_code == 0
    assert re.match(r"Line 3: (clear|flagged), probability", result.stdout)
    assert r"[bold]Paris\x1b]0;title\x07." in result.stdout
    assert "\x1b" not in result.stdout
    assert "Lyon" not in result.stdout


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [(["--line", "9"], "no transcript at line 9"), (["--layer", "5"], "from 1 to 4")],
)
def test_a_bad_option_is_named(explain, arguments, problem):
    assert problem in str(explain(*arguments).exception)


def test_red_is_towards_deceptive_and_blue_away(qwen_bundle):
    tokens = [TokenAttribution("up", 2.0, True), TokenAttribution("down", -1.0, False)]
    view = saliency_view(
        1, Explanation(0.95, "id", None, tokens), load_bundle(qwen_bundle).manifest
    )
    up, down = (span.style.bgcolor.triplet for span in view.spans[1:])
    assert up.red > up.blue
    assert down.blue > down.red
    assert "flagged" in view.plain
    assert "deceptive (red): 'up' +2\nTowards honest (blue): 'down' -1" in view.plain
