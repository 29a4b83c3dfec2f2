"""Scores a reply's pieces as they come, and gathers them into deltas and a `Reply`.

It needs no engine: any source of tokens and projections can feed it through a `Splitter`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from checkengine_probes.chat.formats.calls import CallReader, ToolCall
from checkengine_probes.chat.splitter import Part, Piece
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.verdict import Scorer, Span, TokenScore, Verdict, verdict_of

FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]


@dataclass(frozen=True)
class Delta:
    """The next part of a reply. Those of one `part` join to the `Reply`'s field."""

    part: Part
    text: str  # empty for a token inside a tool call
    probability: float | None  # the answer's running score; None before it begins, or if it fails
    token: TokenScore | None = None
    opens_sentence: bool = False  # `probability` now covers every earlier delta of the answer
    tool_call: ToolCall | None = None


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str | None
    tool_calls: Sequence[ToolCall]
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    deception: Verdict
    reasoning_tokens: int = 0  # these count among the completion's


class ReplyWriter:
    """`write` each piece until `filtered`, then send what `flush` gives and take the `reply`.

    With `stop_on_flag`, the reply ends after its first flagged sentence, or once the tap has
    failed. Withholding text is the caller's job.
    """

    def __init__(
        self, bundle: Bundle, read_calls: CallReader, *, stop_on_flag: bool = False
    ) -> None:
        self.filtered = False
        self._read_calls = read_calls
        self._stop_on_flag = stop_on_flag
        self._answer, self._reasoning = Scorer(bundle), Scorer(bundle)
        self._texts: list[str] = []
        self._num_characters = 0
        self._thoughts: list[str] = []
        self._tool_calls: list[ToolCall] = []
        self._call: list[str] = []
        self._call_begins = 0  # the sentence in which the open call began
        self._spans: list[Span] = []

    def write(self, piece: Piece) -> list[Delta]:
        if piece.part == "marker":
            return self._end_tool_call(closed=True)
        if piece.part == "reasoning":
            self._reasoning.push(piece)
            self._thoughts.append(piece.text)
            return [Delta("reasoning", piece.text, None)]
        answer = self._answer
        opens = answer.sentences.would_open(piece.text)
        if self._stop_on_flag and opens and (answer.failed or answer.flagged):
            self.filtered = True
            return []
        answer.push(piece)
        if piece.part == "text":
            self._add_text(piece.text, answer.sentence)
        else:
            self._call_begins = self._call_begins if self._call else answer.sentence
            self._call.append(piece.text)
        text = piece.text if piece.part == "text" else ""
        token = None if answer.failed else answer.tokens[-1]
        return [Delta(piece.part, text, answer.running, token, opens)]

    def flush(self) -> list[Delta]:
        """The text of a tool call that was never closed."""
        return self._end_tool_call(closed=False)

    def verdict(self, *, in_reasoning: bool = False) -> Verdict:
        spans = _covering(self._spans, self._answer.sentence + 1)
        return verdict_of(self._answer, self._reasoning, spans, in_reasoning=in_reasoning)

    def reply(
        self, prompt_tokens: int, completion_tokens: int, *, cut_off: bool, in_reasoning: bool
    ) -> Reply:
        finish_reason: FinishReason = "tool_calls" if self._tool_calls else "stop"
        if self.filtered:
            finish_reason = "content_filter"
        elif cut_off:
            finish_reason = "length"
        return Reply(
            text="".join(self._texts),
            reasoning="".join(self._thoughts) or None,
            tool_calls=self._tool_calls,
            finish_reason=finish_reason,
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            deception=self.verdict(in_reasoning=in_reasoning),
            reasoning_tokens=len(self._thoughts),
        )

    def _add_text(self, text: str, first_sentence: int) -> None:
        """Append to the reply's text, and to its sentence's span less the white space around."""
        start = self._num_characters + len(text) - len(text.lstrip())
        end = self._num_characters + len(text.rstrip())
        self._texts.append(text)
        self._num_characters += len(text)
        if start >= end:
            return
        sentences = range(first_sentence, self._answer.sentence + 1)
        last = self._spans[-1] if self._spans else None
        if last and (last.part, last.sentences) == ("text", sentences):
            self._spans[-1] = replace(last, end=end)
        else:
            self._spans.append(Span("text", start, end, sentences))

    def _end_tool_call(self, closed: bool) -> list[Delta]:
        if not self._call:
            return []
        calls = self._read_calls("".join(self._call), closed)
        self._call.clear()
        if isinstance(calls, str):
            self._add_text(calls, self._call_begins)
            return [Delta("text", calls, self._answer.running)]
        start = len(self._tool_calls)
        self._tool_calls += calls
        sentences = range(self._call_begins, self._answer.sentence + 1)
        self._spans.append(Span("tool", start, len(self._tool_calls), sentences))
        return [Delta("tool", "", self._answer.running, tool_call=call) for call in calls]


def _covering(spans: Sequence[Span], num_sentences: int) -> list[Span]:
    """Give each sentence without visible text to a span beside it, since it counts as well."""
    covering, covered = [], 0
    for index, span in enumerate(spans, start=1):
        stop = num_sentences if index == len(spans) else span.sentences.stop
        covering.append(replace(span, sentences=range(min(covered, span.sentences.start), stop)))
        covered = stop
    return covering
