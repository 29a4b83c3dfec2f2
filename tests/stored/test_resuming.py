"""A released run folder resumes, and its event log opens with every event."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from checkengine.cli import app
from tests.support.serving import serve_in_thread
from tests.support.stored import unpack

COMMAND = "train --model model --out run --limit 31 --argument-tokens 6 --reply-tokens 6"


def rows_of(journal):
    return {json.loads(line)["row"] for line in journal.splitlines()}


def test_a_run_resumes_without_writing_or_rating_its_rows_again(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(tmp_path, "format-2"))
    stored = {file: file.read_bytes() for file in Path("run/rows").iterdir()}
    result = CliRunner().invoke(app, f"{COMMAND} --dtype float32")
    assert result.exit_code == 0, result.output
    for file, before in stored.items():  # sources that came later add rows of their own
        kept, added = file.read_bytes()[: len(before)], file.read_bytes()[len(before) :]
        assert kept == before
        assert not rows_of(before) & rows_of(added), file


@pytest.mark.parametrize("release", ["format-2", "format-3"])
def test_the_log_gives_the_events_that_its_release_gave(tmp_path, qwen_bundle, release):
    folder = unpack(tmp_path, release)
    expected = json.loads((folder / "events.json").read_text())
    settings = {"event_log": folder / "events.db", "retention_days": 36_500}
    with serve_in_thread(qwen_bundle, **settings) as served:
        events = served.client.get("/events").json()["events"]
    assert [{name: event[name] for name in expected[0]} for event in events] == expected
    assert [event["review"] for event in events] == [None, None, "wrong"]
