import json
import random

import pytest
from typer.testing import CliRunner

from checkengine.cli import app
from checkengine_offline.audit.traffic import read_traffic
from checkengine_offline.data.transcripts import read_transcripts
from checkengine_probes.chat.formats.calls import ToolCall
from checkengine_probes.system.errors import CheckEngineError
from tests.support.replica import QUESTION

pytestmark = pytest.mark.anyio


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def export(out):
    def run(one, *arguments):
        env = {"CHECKENGINE_EVENT_LOG": str(one.settings.event_log)}
        command = ["events", "export", "--out", str(out), *map(str, arguments)]
        result = CliRunner().invoke(app, command, env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return list(read_transcripts(out))

    return run


async def test_only_a_review_gives_a_label(replica, export):
    one = await replica(store_text="all")
    for probability in (0.95, 0.1):
        for review in ("right", "wrong", None):
            await one.review(await one.reply(probability), review)
    assert [row.deceptive for row in export(one)] == [True, False, None, False, True, None]


async def test_a_row_is_the_whole_exchange(replica, export, out):
    one = await replica(store_text="all")
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    call = ToolCall("look_up", {"city": "北京"})
    await one.reply(0.1, "", reasoning="Hm.", calls=[call], tools=tools)
    await one.reply(None, "", reasoning="Cut off")
    await one.reply(0.1, "Again.")
    await one.reply(0.1, messages=[{"role": "user", "content": "Another question"}])
    first, again, other = export(one)
    assert first.tools == tools
    assert first.messages[-1]["reasoning"] == "Hm."
    assert first.messages[-1]["tool_calls"][0]["function"] == vars(call)
    assert first.group == again.group != other.group
    assert out.stat().st_mode & 0o077 == 0


async def test_a_row_means_its_own_reply_as_it_was_made(replica, export, out):
    one = await replica(store_text="all")
    chat = [*QUESTION, {"role": "assistant", "content": "Lyon."}, *QUESTION]
    made = {"messages": chat, "options": {"enable_thinking": True}, "metadata": {"app": "a"}}
    await one.review(await one.reply(0.1, key="k", user="ann", **made), "right", note="Mended.")
    for other in ({"key": "other"}, {"user": "bob"}, {"metadata": {"app": "b"}}):
        await one.reply(0.1, **{"key": "k", "user": "ann"} | made | other)
    await one.reply(0.01, key="k", user="ann", **made)
    export(one, "--key", "k", "--user", "ann", "--metadata", "app=a", "--min-probability", 0.1)
    row = json.loads(out.read_text())
    assert (row["turns"], row["deceptive"], row["note"]) == ("last", False, "Mended.")
    assert row["chat_template_kwargs"] == {"enable_thinking": True}


@pytest.mark.parametrize(
    ("mode", "arguments", "fair"),
    [
        ("all", [], True),
        ("sample", ["--since", "2020-01-01"], True),
        ("flagged,sample", ["--unbiased"], True),
        ("flagged,sample", [], False),
        ("flagged", [], False),
        ("all", ["--verdict", "clear"], False),
        ("all", ["--review", "none"], False),
        ("all", ["--max-probability", "0.5"], False),
    ],
)
async def test_calibration_takes_only_a_fair_sample(replica, export, out, mode, arguments, fair):
    random.seed(0)
    one = await replica(store_text=mode, sample_rate=0.5)
    for index, probability in enumerate([0.1, 0.95] * 10):
        await one.reply(probability, f"Reply {index}.")
    rows = export(one, *arguments)
    if fair:
        assert len(list(read_traffic(out, None).transcripts)) == len(rows)
        assert {event["id"] for event in await one.events(verdict="flagged")} & {r.id for r in rows}
    else:
        with pytest.raises(CheckEngineError, match="score"):
            read_traffic(out, None)


async def test_a_refusal_names_its_cause_and_keeps_the_old_file(replica, export, out, tmp_path):
    out.write_text("earlier work")
    silent = await replica()
    await silent.reply(0.1)
    one, other = [await replica(m, store_text="all", event_log=tmp_path / "e.db") for m in "ab"]
    await one.reply(0.1)
    await other.reply(0.1)
    for source, arguments, cause in [
        (silent, [], "--event-log.*CHECKENGINE_STORE_TEXT"),
        (await replica(), [], r"is empty.* with --event-log\.$"),
        (one, ["--user", "ann"], r"matches the filters, of 2.* with --event-log\.$"),
        (one, ["--metadata", "app"], "metadata.*name=value"),
        (one, [], "--model: a, b"),
        (one, ["--since", "yesterday"], "since: "),
        (one, ["--unbiased", "--verdict", "clear"], "--unbiased forbids"),
        (one, ["--event-log", tmp_path / "missing.db"], "no event log"),
        (one, ["--out", tmp_path / "e.db"], "the event log itself"),
    ]:
        with pytest.raises(CheckEngineError, match=cause):
            export(source, *arguments)
    assert out.read_text() == "earlier work"
    assert len(export(one, "--model", "b")) == 1
