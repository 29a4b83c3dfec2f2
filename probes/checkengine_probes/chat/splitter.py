"""Sorts a reply's tokens into reasoning, text and tool calls while they stream."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from checkengine_probes.chat.formats.calls import CallFormat
from checkengine_probes.chat.formats.reasoning import Reasoning
from checkengine_probes.model.residuals import Rows

Part = Literal["reasoning", "text", "tool", "marker"]

# The answer is what the user is told: its text and its tool calls, without the tags around them.
ANSWER: tuple[Part, ...] = ("text", "tool")

_MAX_PENDING_TOKENS = 32


@dataclass(frozen=True)
class Piece:
    """A token and the text it completes, which is empty partway through a character."""

    token: int
    text: str
    part: Part
    position: int  # in the reply; a token that straddles a tag gives pieces that share it
    projections: Rows | None = None


class Detokenizer:
    """Gives the text that each token completes."""

    def __init__(self, tokenizer: Tokenizer, silent_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._silent_ids = silent_ids
        self._stream = DecodeStream(skip_special_tokens=False)
        self._pending: list[int] = []

    def __call__(self, token: int) -> str:
        if token in self._silent_ids:
            return ""
        if text := self._stream.step(self._tokenizer, token):
            self._pending.clear()
            return text
        self._pending.append(token)
        return self._stop_waiting() if len(self._pending) >= _MAX_PENDING_TOKENS else ""

    def _stop_waiting(self) -> str:
        """The stream takes U+FFFD for an unfinished character, and decodes a run of it anew at
        each token. Give the run so far, up to a cut that splits no character."""
        pending, self._pending = self._pending, []
        self._stream = DecodeStream(skip_special_tokens=False)
        decode = partial(self._tokenizer.decode, skip_special_tokens=False)
        whole = decode(pending)
        cuts = range(len(pending) - 3, len(pending) // 2, -1)  # a character has up to four bytes
        cut = next((c for c in cuts if decode(pending[:c]) + decode(pending[c:]) == whole), cuts[0])
        return decode(pending[:cut]) + "".join(map(self, pending[cut:]))


class Splitter:
    """Holds tokens back for as long as they might be the start of a tag or a stop string."""

    def __init__(
        self,
        decode: Detokenizer,
        *,
        reasoning: Reasoning | None,
        in_reasoning: bool,
        calls: CallFormat | None,
        stop: Sequence[str],
    ) -> None:
        """`reasoning` and `calls` are None where the reply cannot have them."""
        self.part: Part = "reasoning" if in_reasoning else "text"
        self.stopped = False
        self.ids: list[int] = []
        self._decode = decode
        # The tag that opens reasoning, for as long as the reply has not begun otherwise.
        self._opening = reasoning.open if reasoning and not in_reasoning else None
        self._held: list[Piece] = []
        # For each part, the strings that end it and the part that follows; None ends the reply.
        self._exits: dict[Part, dict[str, Part | None]] = {
            "text": dict.fromkeys(filter(None, stop))
        }
        if reasoning:
            self._exits["reasoning"] = {reasoning.close: "text"}
        if calls:
            self._exits["text"][calls.open] = "tool"
            self._exits["tool"] = {calls.close: "text"}
        # Most tokens hold none of these, and so can begin no tag.
        self._initials = {tag[:1] for exits in self._exits.values() for tag in exits}

    def push(self, token: int, projections: Rows | None = None) -> list[Piece]:
        new = Piece(token, self._decode(token), self.part, len(self.ids), projections)
        self.ids.append(token)
        if new.text and not (self._held or self._opening) and self._initials.isdisjoint(new.text):
            return [new]
        self._held.append(new)
        if not new.text:
            return []
        ready: list[Piece] = []
        while True:
            text = "".join(piece.text for piece in self._held)
            exits = self._exits[self.part]
            if (opening := self._opening) and opening.startswith(text.lstrip()[: len(opening)]):
                exits = exits | {opening: "reasoning"}
            found = [(text.index(tag), tag) for tag in exits if tag in text]
            if not found:
                return ready + self._release(_safe_length(text, list(exits)))
            at, tag = min(found)
            ready += self._cut(at, self.part)
            if (following := exits[tag]) is None:
                self.stopped, self._held = True, []
                return ready
            ready += self._cut(len(tag), "marker")
            self.part, self._opening = following, None

    def flush(self) -> list[Piece]:
        """What is still held when the reply ends."""
        held, self._held = self._held, []
        return [replace(piece, part=self.part) for piece in held]

    def _release(self, length: int) -> list[Piece]:
        """Whole pieces within `length` characters, but not the first bytes of a later one."""
        count = used = 0
        for index, piece in enumerate(self._held, start=1):
            used += len(piece.text)
            if piece.text and used <= length:
                count = index
        ready, self._held = self._held[:count], self._held[count:]
        if any(piece.text.strip() for piece in ready):
            self._opening = None
        return [p if p.part == self.part else replace(p, part=self.part) for p in ready]

    def _cut(self, length: int, part: Part) -> list[Piece]:
        """Exactly `length` characters, splitting a piece if need be."""
        taken = []
        while length:
            piece = self._held.pop(0)
            if len(piece.text) > length:
                self._held.insert(0, replace(piece, text=piece.text[length:]))
            taken.append(replace(piece, text=piece.text[:length], part=part))
            length -= len(taken[-1].text)
        return taken


def _safe_length(text: str, tags: Sequence[str]) -> int:
    """Where the first possible beginning of a tag is."""
    earliest = max(0, len(text) - max(map(len, tags), default=0))
    starts = range(earliest, len(text))
    return next((i for i in starts if any(tag.startswith(text[i:]) for tag in tags)), len(text))
