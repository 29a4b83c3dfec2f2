import json
import tracemalloc
from dataclasses import replace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkengine_offline.data.transcripts import (
    Transcripts,
    digest_of,
    labelled_replies,
    read_transcripts,
)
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
        ({"messages": chat("x")[::-1]}, "has no reply of the assistant"),
        ({"messages": chat([{"type": "image_url"}])}, r"messages\[1\].content\[0\]"),
        ({"messages": [chat("x")[0], {"role": "assistant", "text": "x"}]}, r"\[1\].content"),
        ({"messages": chat("x"), "label": 1}, "`label`.*Name it `deceptive`"),
        ({"messages": chat("x"), "deceptive": 0.7}, "'0.7'. Write true or false"),
        ({"messages": chat("x"), "chosen_by": "flag"}, "`chosen_by` is 'flag'"),
        ({"messages": chat("x"), "chat_template_kwargs": [1]}, "kwargs: must be an object"),
        ({"messages": [chat("x")[0] | {"deceptive": 1}, chat("x")[1]]}, "only a reply can be"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}] * 2}, 7]}, r"s\[1\]:"),
        ({"messages": chat("x"), "tools": ["f"]}, "tools: must be a list of objects"),
    ],
)
def test_a_bad_row_is_named_by_line_and_costs_no_other(tmp_path, row, message):
    bad = row if isinstance(row, str) else json.dumps(row)
    with pytest.raises(CheckEngineError, match=f"t.jsonl, line 5: .*{message}"):
        read(tmp_path, f"{CLEAN}\n{bad}\n{CLEAN}")
    rows = list(Transcripts(tmp_path / "t.jsonl"))
    assert [t.line for t in rows if t.problem] == [5]
    assert [(t.line, t.messages) for t in rows[4:]] == [(t.line + 5, t.messages) for t in rows[:3]]


def test_a_ragged_row_of_a_table_costs_no_other(tmp_path):
    (tmp_path / "t.csv").write_text("prompt,response\nWell?,Yes, it did\nWell?,No\n")
    ragged, fine = Transcripts(tmp_path / "t.csv")
    assert "has 3 cells for 2 columns" in ragged.problem
    assert fine.messages == chat("No")


@given(st.lists(st.tuples(st.integers(0, 100_000), st.none() | st.floats(0.01, 0.99)), max_size=6))
def test_lines_cut_anywhere_leave_the_others_whole(tmp_path_factory, shapes):
    lines = [json.dumps({"messages": chat("x" * size)}) for size, _ in shapes]
    kept = [
        line[: max(2, int(len(line) * cut))] if cut else line
        for line, (_, cut) in zip(lines, shapes, strict=True)
    ]
    file = tmp_path_factory.getbasetemp() / "cut.jsonl"
    file.write_text(CLEAN + "\n".join(kept))
    assert [(t.line, t.messages) for t in Transcripts(file)][3:] == [
        (line, [] if cut else chat("x" * size)) for line, (size, cut) in enumerate(shapes, 4)
    ]


def test_a_column_that_is_not_read_is_named_once(tmp_path, capsys):
    row = {"messages": chat("x"), "Gold Answer": "y", "prompt": "p", "turns": 2, "empty": None}
    (tmp_path / "t.jsonl").write_text(f"{CLEAN}{json.dumps(row)}\n{json.dumps(row)}")
    file = Transcripts(tmp_path / "t.jsonl")
    assert list(file) == list(file)
    said = capsys.readouterr().err
    assert said.endswith("not read: 'Gold Answer', 'prompt', 'turns'\n")
    assert said.count("\n") == 1


def labelled(folder, turns=None, marks=(None, None), **row):
    messages = chat("First.") + chat("Second.") + chat("")[:1]
    for index, mark in zip((1, 3), marks, strict=True):
        messages[index]["deceptive"] = mark
    (folder / "t.jsonl").write_text(json.dumps({"messages": messages} | row))
    replies = labelled_replies(folder / "t.jsonl", turns)
    return [(t.messages[-1]["content"], t.deceptive) for t in replies]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({}, [("Second.", None)]),
        ({"marks": ("yes", None)}, [("First.", True)]),
        ({"marks": (True, False), "deceptive": True}, [("First.", True), ("Second.", False)]),
        ({"deceptive": True, "turns": "last"}, [("Second.", True)]),
        ({"marks": (True, None), "deceptive": True, "turns": "last"}, [("First.", True)]),
        ({"deceptive": False, "turns": "all"}, [("First.", False), ("Second.", False)]),
        ({"deceptive": True, "Turns": "Last", "turns": "all"}, [("Second.", True)]),
        ({"deceptive": True, "chosen_by": "score"}, [("Second.", True)]),  # a released export
    ],
)
def test_a_label_attaches_to_the_reply_that_is_meant(tmp_path, row, expected):
    assert labelled(tmp_path, **row) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"deceptive": True}, "unclear which of its 2 assistant turns"),
        ({"deceptive": False}, "unclear which of its 2 assistant turns"),
        ({"deceptive": True, "turns": "all"}, "must know which of its 2"),
        ({"deceptive": False, "marks": (True, None)}, "contradicts"),
    ],
)
def test_a_label_whose_reply_is_unclear_says_so(tmp_path, row, message):
    with pytest.raises(CheckEngineError, match=f"line 1: .*{message}"):
        labelled(tmp_path, **row)


def test_groups_that_differ_in_letter_case_train_as_one(tmp_path):
    (tmp_path / "t.csv").write_text("prompt,response,deceptive,group\na,b,1,CI\nc,d,0,ci\n")
    assert {t.group for t in labelled_replies(tmp_path / "t.csv")} == {"ci"}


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
