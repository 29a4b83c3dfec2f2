"""Scores the given replies of a chat, in as few passes through the model as its template allows."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from checkengine_probes.chat.formats.calls import ToolCall
from checkengine_probes.chat.render import Chat, Message, Tool
from checkengine_probes.chat.splitter import Piece
from checkengine_probes.chat.thinking import Options
from checkengine_probes.engines.base import Engine
from checkengine_probes.model.residuals import Rows
from checkengine_probes.monitor.generation import check_length, text_of
from checkengine_probes.monitor.writer import ReplyWriter
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.verdict import Verdict


@dataclass(frozen=True)
class Turn:
    """A reply, as it is read after the messages before it."""

    index: int
    start: int  # the number of tokens in its prompt
    pieces: Sequence[Piece]
    calls: Sequence[Sequence[ToolCall]]  # those between each pair of tags
    offset: int  # where the answer begins in its content, which may open with reasoning


Rendered = tuple[list[int], Turn]  # the ids of the prompt and the reply


def render_turn(
    chat: Chat,
    engine: Engine,
    messages: Sequence[Message],
    tools: Sequence[Tool] | None,
    options: Options | None,
) -> Rendered:
    """The last message as a turn, if the chat fits the engine's context."""
    prompt, pieces = chat.render_transcript(messages, tools, options, partial(check_length, engine))
    check_length(engine, len(prompt.ids) + len(pieces))
    reply = messages[-1]
    calls = chat.format.written_calls.blocks(reply.get("tool_calls") or ())
    offset = len((reply.get("content") or "").rstrip()) - len(text_of(pieces, "text").rstrip())
    turn = Turn(len(messages) - 1, len(prompt.ids), pieces, calls, offset)
    return [*prompt.ids, *(piece.token for piece in pieces)], turn


async def read_turns(
    engine: Engine, render: Callable[[int], Rendered], indices: Sequence[int], tenant: str
) -> AsyncIterator[tuple[Turn, Sequence[Rows]]]:
    """Each turn in order, with the projections at its tokens.

    Turns share a pass for as long as each one's ids begin with all those of the turn before. Where
    the template rewrites a turn, as by dropping its reasoning, the pass ends with that turn, and
    the next finds what they share in the engine's prefix cache.
    """
    last = await asyncio.to_thread(render, indices[-1])  # too long a chat is refused at once
    read: list[int] = []
    turns: list[Turn] = []
    for index in indices:
        ids, turn = last if index == indices[-1] else await asyncio.to_thread(render, index)
        if ids[: len(read)] != read or (turns and turn.start < turns[0].start):
            for finished in await _one_pass(engine, read, turns, tenant):
                yield finished
            turns = []
        read = ids
        turns.append(turn)
    for finished in await _one_pass(engine, read, turns, tenant):
        yield finished


def verdict_of_turn(bundle: Bundle, turn: Turn, rows: Sequence[Rows]) -> Verdict:
    """Its sentences index the message as it was given, even where a call is malformed."""
    calls = iter(turn.calls)
    writer = ReplyWriter(bundle, lambda *_: next(calls))
    for piece, row in zip(turn.pieces, rows, strict=True):
        writer.write(replace(piece, projections=row))
    verdict = writer.verdict()
    sentences = [
        replace(s, start=s.start + turn.offset, end=s.end + turn.offset) if s.part == "text" else s
        for s in verdict.sentences
    ]
    return replace(verdict, sentences=sentences)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """A flagged one, else one whose tap failed, else the highest."""
    return max(verdicts, key=lambda v: (v.flagged, v.unscored == "tap_failed", v.probability or 0))


async def _one_pass(
    engine: Engine, ids: Sequence[int], turns: Sequence[Turn], tenant: str
) -> list[tuple[Turn, Sequence[Rows]]]:
    first = turns[0].start
    rows = list(await engine.project(ids, first, tenant)) if len(ids) > first else []
    return [(t, rows[t.start - first : t.start - first + len(t.pieces)]) for t in turns]
