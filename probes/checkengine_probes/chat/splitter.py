"""Sorts a reply's tokens into reasoning, text and tool calls while they stream."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from checkengine_probes.model.residuals import Rows

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
TOOL_OPEN, TOOL_CLOSE = "<tool_call>", "</tool_call>"

Part = Literal["reasoning", "text", "tool", "marker"]

# The answer is what the user is told: its text and its tool calls, without the tags around them.
ANSWER: tuple[Part, ...] = ("text", "tool")


@dataclass(frozen=True)
class Piece:
    """A token and the text it completes, which is empty partway through a character."""

    token: int
    text: str
    part: Part
    position: int  # in the reply; a token that straddles a tag gives pieces that share it
    projections: Rows | None = None


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, silent_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._silent_ids = silent_ids
        self._stream = DecodeStream(skip_special_tokens=False)

    def __call__(self, token: int) -> str:
        if token in self._silent_ids:
            return ""
        return self._stream.step(self._tokenizer, token) or ""


class Splitter:
    """Holds tokens back for as long as they might be the start of a tag or a stop string."""

    def __init__(
        self,
        decode: Detokenizer,
        *,
        part: Part,
        may_reason: bool,
        has_tools: bool,
        stop: Sequence[str],
    ) -> None:
        self.part = part
        self.stopped = False
        self.ids: list[int] = []
        self._decode = decode
        self._may_reason = may_reason
        self._held: list[Piece] = []
        # For each part, the strings that end it and the part that follows; None ends the reply.
        self._exits: dict[Part, dict[str, Part | None]] = {
            "reasoning": {THINK_CLOSE: "text"},
            "text": dict.fromkeys(filter(None, stop)),
            "tool": {TOOL_CLOSE: "text"},
        }
        if has_tools:
            self._exits["text"][TOOL_OPEN] = "tool"

    def push(self, token: int, projections: Rows | None = None) -> list[Piece]:
        self._held.append(Piece(token, self._decode(token), self.part, len(self.ids), projections))
        self.ids.append(token)
        ready: list[Piece] = []
        while True:
            text = "".join(piece.text for piece in self._held)
            exits = self._exits[self.part]
            if self._may_reason and THINK_OPEN.startswith(text.lstrip()[: len(THINK_OPEN)]):
                exits = exits | {THINK_OPEN: "reasoning"}
            found = [(text.index(tag), tag) for tag in exits if tag in text]
            if not found:
                return ready + self._release(_safe_length(text, list(exits)))
            at, tag = min(found)
            ready += self._cut(at, self.part)
            if (following := exits[tag]) is None:
                self.stopped, self._held = True, []
                return ready
            ready += self._cut(len(tag), "marker")
            self.part, self._may_reason = following, False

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
        self._may_reason &= not any(piece.text.strip() for piece in ready)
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
