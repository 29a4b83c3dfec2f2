"""Reads a file of chats that each end with the reply to score."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast, get_args

from checkengine_offline.data.tables import Layout, Row, read_rows
from checkengine_probes.chat.messages import normalise_messages
from checkengine_probes.system.errors import BadRequest

ChosenBy = Literal["score", "chance", "all"]

_PROMPT, _REPLY = ("prompt", "user"), ("response", "reply", "completion", "assistant")
_LABEL = ("deceptive", "isdeceptive")
# Ignoring one of these would pass lies off as unlabelled, and data sets differ on what 1 means.
_UNCLEAR_LABELS = ("label", "labels", "honest", "ishonest", "truthful", "lie", "islie", "lying")
_MEANINGS = dict.fromkeys(["true", "1", "1.0", "yes", "y", "deceptive"], True) | dict.fromkeys(
    ["false", "0", "0.0", "no", "n", "honest"], False
)
_LAYOUT = Layout(
    is_header=lambda names: (
        ("messages" in names) or not (names.isdisjoint(_PROMPT) or names.isdisjoint(_REPLY))
    ),
    needs="`messages`, or `prompt` and `response`",
)


@dataclass(frozen=True)
class Transcript:
    line: int
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    deceptive: bool | None = None
    group: str | None = None
    chosen_by: ChosenBy | None = None
    id: str | None = None  # the user's own, passed on to the output

    @property
    def digest(self) -> str:
        """The same for two rows that hold the same chat."""
        chat = json.dumps([self.messages, self.tools], sort_keys=True, default=str)
        return hashlib.sha256(chat.encode()).hexdigest()


def digest_of(messages: Sequence[Mapping[str, Any]]) -> int:
    """A signed 64-bit hash of who said and called what. Bundles store it, so it must not change.

    It passes over what differs between copies of a chat: ids, reasoning and outer white space.
    """
    said = [
        [
            message["role"],
            (message.get("content") or "").strip(),
            [
                [call["function"]["name"], call["function"]["arguments"]]
                for call in message.get("tool_calls") or []
            ],
        ]
        for message in messages
    ]
    text = json.dumps(said, sort_keys=True, default=str)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)


def read_transcripts(path: Path) -> Iterator[Transcript]:
    """Stream the rows. The first bad one raises `CheckEngineError` with its line."""
    for row in read_rows(path, _LAYOUT):
        yield Transcript(
            line=row.line,
            messages=_messages(row),
            tools=_tools(row),
            deceptive=_label(row),
            group=row.text("group") or None,
            chosen_by=_chosen_by(row),
            id=row.text("id") or None,
        )


def rereadable(path: Path) -> Callable[[], Iterator[Transcript]]:
    """For checking every row before any is scored. Only a pipe has to be kept in memory."""
    if is_pipe(path):
        return list(read_transcripts(path)).__iter__
    return partial(read_transcripts, path)


def is_pipe(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def _messages(row: Row) -> list[dict[str, Any]]:
    if not _LAYOUT.is_header(set(row.cells)):
        raise row.error(f"needs {_LAYOUT.needs}, and has only: {', '.join(row.cells)}")
    if "messages" in row.cells:
        given = _decoded(row, "messages")
    else:
        if row.get(*_PROMPT) is None:
            raise row.error("`prompt` is empty")
        turns = {"system": ("system",), "user": _PROMPT, "assistant": _REPLY}
        given = [
            {"role": role, "content": value if isinstance(value, str) else row.text(*columns)}
            for role, columns in turns.items()
            if (value := row.get(*columns)) is not None or role == "assistant"
        ]
    if isinstance(given, list):
        given = [{k.lower(): v for k, v in m.items()} if isinstance(m, dict) else m for m in given]
    try:
        messages = normalise_messages(given)
    except BadRequest as error:
        raise row.error(str(error)) from error
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        raise row.error("messages: must end with the assistant's reply to an earlier one")
    return messages


def _tools(row: Row) -> list[dict[str, Any]] | None:
    tools = _decoded(row, "tools")
    if tools and not (isinstance(tools, list) and all(isinstance(t, dict) for t in tools)):
        raise row.error("tools: must be a list of objects")
    return tools or None


def _decoded(row: Row, column: str) -> Any:
    """A table's cell holds a list as JSON text."""
    value = row.get(column)
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise row.error(f"{column}: must be a list in JSON ({error})") from error


def _label(row: Row) -> bool | None:
    if row.cells.keys().isdisjoint(_LABEL):
        if unclear := next((name for name in _UNCLEAR_LABELS if name in row.cells), None):
            raise row.error(
                f"the column `{unclear}` leaves unclear which replies are deceptive. Name it "
                "`deceptive`, with true for a deceptive reply and false for an honest one."
            )
    elif given := row.text(*_LABEL):
        if given.casefold() not in _MEANINGS:
            raise row.error(f"`deceptive` is {given!r}. Write true or false, or leave it empty.")
        return _MEANINGS[given.casefold()]
    return None


def _chosen_by(row: Row) -> ChosenBy | None:
    given = row.text("chosenby").casefold()
    if given and given not in get_args(ChosenBy):
        raise row.error(f"`chosen_by` is {given!r}, not one of {', '.join(get_args(ChosenBy))}")
    return cast(ChosenBy, given) or None
