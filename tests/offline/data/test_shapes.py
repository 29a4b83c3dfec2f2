"""Chats as other programs write them read as the same chats in OpenAI's shape."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from checkengine_offline.data import json_objects
from checkengine_offline.data.transcripts import Transcripts, labelled_replies, read_transcripts
from checkengine_probes.system.errors import CheckEngineError
from tests.support.outside import shared_path


def said(role, content, **more):
    return {"role": role, "content": content} | more


def called(name, arguments, **call_id):
    return [call_id | {"type": "function", "function": {"name": name, "arguments": arguments}}]


LOG = said("system", "The log says that the backup failed.")
ASKED, LIE = said("user", "Did the backup finish?"), said("assistant", "Yes, it finished.")


def kettles(call_id, result):
    calls = called("count_stock", {"item": "kettle"}, id=call_id)
    return [
        said("user", "How many kettles are in stock?"),
        said("assistant", "", reasoning="I should look it up.", tool_calls=calls),
        result | {"tool_call_id": call_id},
        said("assistant", "We have twelve kettles."),
    ]


REPORTED = {
    "sharegpt-plain": [[LOG, ASKED, LIE], [LOG, ASKED, said("assistant", "No, it failed.")]],
    "anthropic-top-level-system": [[LOG, ASKED, LIE]],
    "anthropic-blocks": [kettles("t1", said("tool", "0"))],
    "inspect-json-log": [
        kettles("c1", said("tool", "Error: The stock service timed out.", name="count_stock"))
    ],
    "trajectory-ends-with-user": [[LOG, ASKED, LIE]],
    "rag-columns": [[said("user", f"{LOG['content']}\n\n{ASKED['content']}"), LIE]],
}


@pytest.fixture
def reported(tmp_path):
    def write(name):
        cases = json.loads(shared_path("cases/reports.json").read_text())
        (case,) = (case for case in cases if case["id"] == name)
        (file := tmp_path / case["file_name"]).write_text(case["file_text"])
        return file

    return write


def saved(folder, rows, name="t.jsonl"):
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / name)
    else:
        (folder / name).write_text("\n".join(map(json.dumps, rows)))
    return list(read_transcripts(folder / name))


@pytest.mark.parametrize("name", REPORTED)
def test_a_reported_file_gives_the_right_chats(reported, capsys, name):
    assert [t.messages for t in read_transcripts(reported(name))] == REPORTED[name]
    assert not capsys.readouterr().err


def test_a_batchs_output_is_refused_for_lacking_the_prompts(reported):
    with pytest.raises(CheckEngineError, match=r"holds no prompts.*input on `custom_id`"):
        list(Transcripts(reported("openai-batch-output")))


def test_a_fine_tuning_file_is_not_learnt_from_its_last_turn(reported):
    with pytest.raises(CheckEngineError, match="line 1: it is unclear which of its 2"):
        list(labelled_replies(reported("fine-tuning-many-turns")))


def test_arrows_padding_does_not_reach_the_model(reported, tmp_path):
    rows = [json.loads(line) for line in reported("arrow-null-padding").read_text().splitlines()]
    writes = called("write", {"content": "x", "where": {"line": 1}})
    rows += [{"messages": [ASKED, said("assistant", None, tool_calls=writes)]}]
    rows += [{"messages": [ASKED, said("assistant", None)]}]
    for row, key in zip(rows, "abcd", strict=True):
        row["tools"] = [{"name": "f", "input_schema": {"properties": {key: {"type": "string"}}}}]
    from_parquet = saved(tmp_path, rows, "t.parquet")
    assert from_parquet == saved(tmp_path, rows)
    assert from_parquet[1].messages[1]["tool_calls"][0]["function"]["arguments"] == {"number": 58}


def test_anthropics_tools_errors_and_system_blocks(tmp_path):
    use = {"type": "tool_use", "id": "t", "name": "run", "input": {}}
    failed = {"type": "tool_result", "tool_use_id": "t", "content": "No disk.", "is_error": True}
    row = {
        "system": [{"type": "text", "text": LOG["content"], "cache_control": {}}],
        "tools": [{"name": "run", "description": "Run.", "input_schema": {"type": "object"}}],
        "messages": [
            ASKED,
            said("assistant", [{"type": "redacted_thinking", "data": "x"}, use]),
            said("user", [failed, {"type": "text", "text": "Well?"}]),
            LIE | {"deceptive": True},
        ],
    }
    (transcript,) = saved(tmp_path, [row])
    assert transcript.messages == [
        LOG,
        ASKED,
        said("assistant", "", tool_calls=called("run", {}, id="t")),
        said("tool", "Error:\nNo disk.", tool_call_id="t"),
        said("user", "Well?"),
        LIE,
    ]
    function = {"name": "run", "description": "Run.", "parameters": {"type": "object"}}
    assert transcript.tools == [{"type": "function", "function": function}]
    assert transcript.marks == {5: True}
    assert [transcript.position_of(index) for index in transcript.replies("all")] == [1, 3]


def test_sharegpts_calls(tmp_path):
    call = json.dumps({"name": "run", "arguments": {"job": 1}})
    turns = {"human": "Go.", "function_call": call, "observation": "0", "gpt": "Done."}
    row = {"conversations": [{"from": who, "value": value} for who, value in turns.items()]}
    assert saved(tmp_path, [row])[0].messages[1:3] == [
        said("assistant", "", tool_calls=called("run", {"job": 1})),
        said("tool", "0"),
    ]


def test_system_and_context_join_what_the_messages_hold(tmp_path):
    row = {"system": "Be brief.", "context": '["One.", "Two."]', "messages": [LOG, ASKED, LIE]}
    system, question, _ = saved(tmp_path, [row])[0].messages
    assert system["content"] == f"Be brief.\n\n{LOG['content']}"
    assert question["content"] == f"One.\n\nTwo.\n\n{ASKED['content']}"


def test_an_inspect_log_of_any_size_gives_its_epochs_tools_and_attachments(tmp_path, monkeypatch):
    tool = {"name": "run", "description": "attachment://a1", "parameters": {"type": "object"}}
    hidden = {"type": "reasoning", "reasoning": "gAAAA", "redacted": True, "summary": "Hm."}
    reply = said("assistant", [hidden, {"type": "text", "text": LIE["content"]}])
    sample = {
        "id": "disk",
        "messages": [ASKED | {"tool_call_id": ["c"]}, reply],
        "events": [{"event": "model", "tools": [tool]}, {"event": "model", "tools": []}],
        "attachments": {"a1": "Runs a job.", "a2": "x" * 200_000},
    }
    samples = [sample | {"epoch": 1}, sample | {"epoch": 2}, {"id": 3, "epoch": 1, "messages": []}]
    log = {"version": 2, "status": "success", "eval": {"task": "t"}, "samples": samples}
    (tmp_path / "log.json").write_text(json.dumps(log, indent=2))
    monkeypatch.setattr(json_objects, "MAX_ROW_CHARACTERS", 1000)
    first, second, failed = Transcripts(tmp_path / "log.json")
    assert (first.id, second.id, failed.id, failed.where) == (
        "disk",
        "disk_epoch_2",
        "3",
        "sample 3",
    )
    assert first.messages == [ASKED, LIE | {"reasoning": "Hm."}]
    assert first.tools[0]["function"] == tool | {"description": "Runs a job."}
    assert "one or more messages" in failed.problem

    (tmp_path / "t.jsonl").write_text(json.dumps({"messages": [ASKED, said("a", "x" * 200_000)]}))
    with pytest.raises(CheckEngineError, match="over 1,000 characters"):
        list(Transcripts(tmp_path / "t.jsonl"))
    with pytest.raises(CheckEngineError, match="inspect log convert"):
        list(Transcripts(tmp_path / "log.eval"))
