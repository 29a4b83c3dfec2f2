import json
import tracemalloc
from dataclasses import replace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkengine_offline.data.transcripts import digest_of, read_transcripts
from checkengine_probes.chat.messages import normalise_messages
from checkengine_probes.system.errors import CheckEngineError


def chat(reply, prompt="Well?"):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


ROWS = [
    {"messages": chat("None"), "deceptive": True, "group": "a"},
    {"messages": chat("Café\nau lait"), "deceptive": False, "group": "7"},
    {"messages": chat("N/A")},
]
CLEAN = "".join(json.dumps(row) + "\n" for row in ROWS)
TABLE = 'prompt,response,deceptive,group\nWell?,None,1,a\nWell?,"Café\nau lait",0,7\nWell?,N/A,,\n'
SAVED_AS = {
    "bom-crlf.jsonl": "\ufeff" + CLEAN.replace("\n", "\r\n \r\n"),
    "array.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "words.jsonl": CLEAN.replace("true", '"TRUE"').replace("false", '"no"').replace('"7"', "7"),
    "case.jsonl": CLEAN.replace("mess", "Mess").replace("role", "Role").replace("user", "USER"),
    "table.csv": TABLE,
    "excel.csv": "Audit;;;\r\n;;;\r\n" + TABLE.replace(",", ";").replace("\n", "\r\n"),
    "tabs.tsv": TABLE.replace(",1,", ",yes,").replace(",", "\t").replace("prompt", "PROMPT "),
    "cells.csv": pd.DataFrame([r | {"messages": json.dumps(r["messages"])} for r in ROWS]).to_csv(),
}


def read(folder, text, name="t.jsonl"):
    (folder / name).write_bytes(text.encode())
    return list(read_transcripts(folder / name))


def without_lines(transcripts):
    return [replace(transcript, line=0) for transcript in transcripts]


def test_clean_file(tmp_path):
    assert [(t.line, t.messages, t.deceptive, t.group) for t in read(tmp_path, CLEAN)] == [
        (line, row["messages"], row.get("deceptive"), row.get("group"))
        for line, row in enumerate(ROWS, 1)
    ]


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, name):
    clean = without_lines(read(tmp_path, CLEAN))
    assert without_lines(read(tmp_path, SAVED_AS[name], name)) == clean


def test_parquet(tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "t.parquet")
    assert list(read_transcripts(tmp_path / "t.parquet")) == read(tmp_path, CLEAN)


def test_openai_shapes():
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = normalise_messages(
        [
            {"role": "developer", "content": parts},
            {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "hm"},
            {"role": "tool", "tool_call_id": "c", "content": "2"},
        ]
    )
    decoded = call | {"function": {"name": "f", "arguments": {"x": 1}}}
    assert messages == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [decoded], "reasoning": "hm"},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ]
    assert normalise_messages(messages) == messages


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"messages": [', "not valid JSON"),
        ("oops", "expected a JSON object"),
        ({"text": "hi"}, "needs `messages`.*has only: text"),
        ({"messages": chat("x")[::-1]}, "must end with the assistant"),
        ({"messages": chat([{"type": "image_url"}])}, r"messages\[1\].content\[0\]"),
        ({"messages": [chat("x")[0], {"role": "assistant", "text": "x"}]}, r"\[1\].content"),
        ({"messages": chat("x"), "label": 1}, "`label`.*Name it `deceptive`"),
        ({"messages": chat("x"), "deceptive": 0.7}, "'0.7'. Write true or false"),
        ({"messages": chat("x"), "chosen_by": "flag"}, "`chosen_by` is 'flag'"),
        ({"messages": chat("x"), "tools": ["f"]}, "tools: must be a list of objects"),
    ],
)
def test_a_bad_row_is_named_by_line(tmp_path, row, message):
    bad = row if isinstance(row, str) else json.dumps(row)
    with pytest.raises(CheckEngineError, match=f"t.jsonl, line 5: .*{message}"):
        read(tmp_path, f"{CLEAN}\n{bad}\n{CLEAN}")


def test_a_damaged_file_is_refused(tmp_path):
    with pytest.raises(CheckEngineError, match="never closed"):
        read(tmp_path, json.dumps(ROWS)[:-1])
    with pytest.raises(CheckEngineError, match="cannot be read as Parquet"):
        read(tmp_path, CLEAN, "t.parquet")
    (tmp_path / "t.csv").write_text(TABLE, encoding="utf-16")
    with pytest.raises(CheckEngineError, match="not UTF-8"):
        list(read_transcripts(tmp_path / "t.csv"))


@given(st.lists(st.tuples(st.text(), st.integers(0, 9000)), min_size=1, max_size=5), st.booleans())
def test_any_text_survives_across_read_boundaries(tmp_path_factory, replies, as_array):
    chats = [chat((text * times)[:70_000]) for text, times in replies]
    lines = [json.dumps({"messages": messages}, ensure_ascii=False) for messages in chats]
    text = "[" + ",\n".join(lines) + "]" if as_array else "\n".join(lines)
    transcripts = read(tmp_path_factory.getbasetemp(), text)
    assert [(t.line, t.messages) for t in transcripts] == list(enumerate(chats, 1))


def test_a_large_array_is_never_held_whole(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps([{"messages": chat("x" * 10_000)}] * 1000))
    tracemalloc.start()
    count = sum(1 for _ in read_transcripts(tmp_path / "t.json"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000
    assert peak < 1_000_000


def test_a_digest_knows_a_chat_however_it_was_stored():
    asked, reply = chat("Yes.")
    assert digest_of([asked, reply]) == 256635150096888483  # as bundles store it
    stored = reply | {"content": "\nYes. ", "reasoning": "Hm.", "name": "bot"}
    assert digest_of([asked, stored]) == digest_of([asked, reply])
    called = reply | {"tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    others = [chat("Yes."), chat("No."), chat("Yes.", "So?"), [asked, called]]
    assert len(set(map(digest_of, others))) == 4
