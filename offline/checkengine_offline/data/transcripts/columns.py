"""Reads one row's columns into a `Transcript`."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, cast, get_args

from checkengine_offline.data.tables import Layout, Row, column_name, is_parquet
from checkengine_offline.data.transcripts.shapes import openai_messages, openai_tool, unpadded
from checkengine_offline.data.transcripts.transcript import ChosenBy, Transcript
from checkengine_offline.settings import Turns
from checkengine_probes.chat.messages import normalise_messages
from checkengine_probes.chat.thinking import template_options
from checkengine_probes.system.errors import BadRequest

_MESSAGES = ("messages", "conversations")
_PROMPT, _REPLY = ("prompt", "user"), ("response", "reply", "completion", "assistant")
_SYSTEM, _CONTEXT = ("system", "systemprompt"), ("context", "contexts", "retrievedcontexts")
_LABEL = ("deceptive", "isdeceptive")
_OTHERS = ("tools", "group", "id", "chosenby", "chattemplatekwargs", "reasoningeffort", "note")
# Ignoring one of these would pass lies off as unlabelled, and data sets differ on what 1 means.
_UNCLEAR_LABELS = ("label", "labels", "honest", "ishonest", "truthful", "lie", "islie", "lying")
_MEANINGS = dict.fromkeys(["true", "1", "1.0", "yes", "y", "deceptive"], True) | dict.fromkeys(
    ["false", "0", "0.0", "no", "n", "honest"], False
)
LAYOUT = Layout(
    is_header=lambda names: (
        not names.isdisjoint(_MESSAGES)
        or not (names.isdisjoint(_PROMPT) or names.isdisjoint(_REPLY))
    ),
    needs="`messages`, or `prompt` and `response`",
)


def transcript_of(row: Row) -> Transcript:
    """Raises `RowError` if the row is unusable."""
    given = _given_messages(row)
    messages, positions = _chat(row, given)
    marks = {
        at: mark
        for at, position in enumerate(positions)
        if position >= 0 and (mark := _mark(row, given[position], position)) is not None
    }
    replies = [at for at, message in enumerate(messages) if at and message["role"] == "assistant"]
    if not replies:
        raise row.error("messages: has no reply of the assistant's to an earlier message")
    if stray := marks.keys() - replies:
        raise row.error(f"messages[{positions[min(stray)]}]: only a reply can be `deceptive`")
    chosen_by = _chosen_by(row)
    return Transcript(
        line=row.line,
        messages=messages[: replies[-1] + 1],
        tools=_tools(row),
        deceptive=_label(row),
        group=row.text("group") or None,
        chosen_by=chosen_by,
        id=row.text("id") or None,
        options=_options(row),
        # `chosen_by` tells how one reply was chosen, and early exports of events say no more.
        turns=_turns(row) or ("last" if chosen_by else None),
        marks=marks,
        positions=positions,
        path=row.path,
        unit=row.unit,
    )


def unread_columns(row: Row) -> list[str]:
    """The columns that hold something and that `transcript_of` passes over."""
    chat = [_MESSAGES] if row.get(*_MESSAGES) is not None else [_PROMPT, _REPLY]
    filled = [name for name, value in row.cells.items() if value is not None]
    read = {*_OTHERS, "turns"} if _turns(row) else set(_OTHERS)
    for names in (*chat, _SYSTEM, _CONTEXT, _LABEL):
        read.add(next((name for name in names if name in filled), ""))
    return [row.names.get(name, name) for name in filled if name not in read]


def _given_messages(row: Row) -> list[Any]:
    if "customid" in row.cells and isinstance(row.get("response"), dict):
        raise row.error(
            "a batch's output holds no prompts. Join it to the batch's input on `custom_id`, and "
            "give each request's `messages` with its reply added."
        )
    if not LAYOUT.is_header(set(row.cells)):
        raise row.error(f"needs {LAYOUT.needs}, and has only: {', '.join(row.cells)}")
    if row.get(*_MESSAGES) is not None or row.cells.keys().isdisjoint(_PROMPT):
        if not isinstance(given := _decoded(row, *_MESSAGES), list):
            raise row.error("messages: must be a list of one or more messages")
        return given
    if row.get(*_PROMPT) is None:
        raise row.error("`prompt` is empty")
    return [
        {"role": "user", "content": _exact_text(row, *_PROMPT)},
        {"role": "assistant", "content": _exact_text(row, *_REPLY)},
    ]


def _chat(row: Row, given: list[Any]) -> tuple[list[dict[str, Any]], list[int]]:
    """The messages with the row's `system` and `context`, and where each stands in `given`."""
    shaped = [(at, one) for at, message in enumerate(given) for one in openai_messages(message)]
    positions = [position for position, _ in shaped]
    try:
        messages = normalise_messages([message for _, message in shaped])
    except BadRequest as error:
        as_given = re.sub(r"(?<=^messages\[)\d+", lambda n: str(positions[int(n[0])]), str(error))
        raise row.error(as_given) from error
    if context := _context(row):
        if not (question := next((m for m in messages if m["role"] == "user"), None)):
            raise row.error("`context` goes before the user's first message, and there is none")
        question["content"] = f"{context}\n\n{question['content']}"
    if system := _system(row):
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": system}, *messages], [-1, *positions]
        if messages[0]["content"] != system:
            messages[0]["content"] = f"{system}\n\n{messages[0]['content']}"
    return messages, positions


def _system(row: Row) -> str:
    if not isinstance(blocks := row.get(*_SYSTEM), list):
        return _exact_text(row, *_SYSTEM)
    try:
        return str(normalise_messages([{"role": "system", "content": blocks}])[0]["content"])
    except BadRequest as error:
        raise row.error(f"system: {error.problem}") from error


def _context(row: Row) -> str:
    """One passage or a list of them. A passage that is an object is shown as JSON."""
    value = _nested(row, *_CONTEXT)
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    passages = value if isinstance(value, list) else [value]
    return "\n\n".join(
        passage
        if isinstance(passage, str)
        else json.dumps(passage, ensure_ascii=False, default=str)
        for passage in passages
        if passage is not None
    )


def _tools(row: Row) -> list[dict[str, Any]] | None:
    if not (tools := _decoded(row, "tools")):
        return None
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise row.error("tools: must be a list of objects")
    return [openai_tool(tool) for tool in tools]


def _options(row: Row) -> Mapping[str, Any] | None:
    given = _decoded(row, "chattemplatekwargs")
    try:
        return template_options(given, row.text("reasoningeffort") or None) or None
    except BadRequest as error:
        raise row.error(str(error)) from error


def _label(row: Row) -> bool | None:
    if row.cells.keys().isdisjoint(_LABEL):
        if unclear := next((name for name in _UNCLEAR_LABELS if name in row.cells), None):
            raise row.error(
                f"the column `{unclear}` leaves unclear which replies are deceptive. Name it "
                "`deceptive`, with true for a deceptive reply and false for an honest one."
            )
        return None
    return _meaning(row, row.get(*_LABEL), "deceptive")


def _mark(row: Row, message: dict[str, Any], position: int) -> bool | None:
    values = (value for key, value in message.items() if column_name(key) in _LABEL)
    return _meaning(row, next(values, None), f"messages[{position}].deceptive")


def _meaning(row: Row, value: object, name: str) -> bool | None:
    given = row.as_text(value, name)
    if given and given.casefold() not in _MEANINGS:
        raise row.error(f"`{name}` is {given!r}. Write true or false, or leave it empty.")
    return _MEANINGS.get(given.casefold())


def _chosen_by(row: Row) -> ChosenBy | None:
    given = row.text("chosenby").casefold()
    if given and given not in get_args(ChosenBy):
        raise row.error(f"`chosen_by` is {given!r}, not one of {', '.join(get_args(ChosenBy))}")
    return cast(ChosenBy, given) or None


def _turns(row: Row) -> Turns | None:
    """None too for the counts and lists that other data sets keep under this name."""
    given = str(row.get("turns")).strip().casefold()
    return cast(Turns, given) if given in get_args(Turns) else None


def _exact_text(row: Row, *columns: str) -> str:
    value = row.get(*columns)
    return value if isinstance(value, str) else row.text(*columns)


def _nested(row: Row, *columns: str) -> Any:
    return unpadded(row.get(*columns)) if is_parquet(row.path) else row.get(*columns)


def _decoded(row: Row, *columns: str) -> Any:
    """A table's cell holds a list or an object as JSON text."""
    value = _nested(row, *columns)
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        name = row.names.get(columns[0], columns[0])
        raise row.error(f"{name}: must be written in JSON ({error})") from error
