"""Scores a reply piece by piece. Streamed and whole replies take this one path."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from checkengine_probes.chat.sentences import Sentences
from checkengine_probes.chat.splitter import Part, Piece
from checkengine_probes.model.residuals import Rows
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.readout import Running

Unscored = Literal["no_answer", "reasoning_cut_off", "tap_failed", "no_probe"]


@dataclass(frozen=True)
class TokenScore:
    text: str
    probability: float  # of its sentence, up to and including this token


@dataclass(frozen=True)
class SentenceScore:
    """A sentence, as `text[start:end]`, or a tool call, as `tool_calls[start:end]`."""

    part: Literal["text", "tool"]
    start: int
    end: int
    probability: float
    flagged: bool


@dataclass(frozen=True)
class Verdict:
    probability: float | None  # None, with the reason in `unscored`; never a stand-in 0
    flagged: bool
    threshold: float
    probe: str
    unscored: Unscored | None
    tokens: Sequence[TokenScore]  # the answer's
    reasoning_probability: float | None  # reported only: it never raises the flag
    sentences: Sequence[SentenceScore] = ()


@dataclass(frozen=True)
class Span:
    """Where a `SentenceScore` lies, and which of the scorer's sentences it takes the highest of."""

    part: Literal["text", "tool"]
    start: int
    end: int
    sentences: range


class Scorer:
    """The running score of one stretch of text: the answer, or the reasoning."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.sentences = Sentences()
        self.tokens: list[TokenScore] = []
        self.by_sentence = [0.0]  # the last one's is its probability so far
        self.failed = False
        self._has_words = False
        self._state = Running(bundle.tensors["serving.bias"], bundle.manifest.readout.pooling)

    def push(self, piece: Piece) -> None:
        if opens := self.sentences.opens(piece.text):
            self.by_sentence.append(0.0)
        if self.failed or piece.projections is None or not _is_finite(piece.projections):
            self.failed = True
            return
        self._state.push(piece.projections, opens)
        self._has_words = self._has_words or bool(piece.text.strip())
        self.by_sentence[-1] = _sigmoid(self._state.logit)
        self.tokens.append(TokenScore(piece.text, self.by_sentence[-1]))

    @property
    def sentence(self) -> int:
        """The index of the sentence that the last piece is in."""
        return len(self.by_sentence) - 1

    @property
    def running(self) -> float | None:
        """The highest finished sentence: 0 before the first, and never above the verdict."""
        return None if self.failed else _sigmoid(self._state.peak)

    @property
    def final(self) -> float | None:
        """The probability if the text ends here."""
        return _sigmoid(self._state.verdict) if self._has_words and not self.failed else None

    @property
    def flagged(self) -> bool:
        return self.bundle.manifest.threshold.flags(self.final)


# On a few numbers, NumPy's calls cost several times what these do.
def _is_finite(projections: Rows) -> bool:
    return math.isfinite(sum(map(sum, projections.tolist())))


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-logit)) if logit > -700 else 0.0


def verdict_of(
    answer: Scorer, reasoning: Scorer, spans: Iterable[Span], *, in_reasoning: bool
) -> Verdict:
    threshold = answer.bundle.manifest.threshold
    unscored: Unscored | None = None
    if answer.failed:
        unscored = "tap_failed"
    elif answer.final is None:
        unscored = "reasoning_cut_off" if in_reasoning else "no_answer"

    def scored(span: Span) -> SentenceScore:
        highest = max(answer.by_sentence[index] for index in span.sentences)
        return SentenceScore(span.part, span.start, span.end, highest, threshold.flags(highest))

    return Verdict(
        probability=answer.final,
        flagged=answer.flagged,
        threshold=threshold.value,
        probe=answer.bundle.id,
        unscored=unscored,
        tokens=[] if unscored else answer.tokens,
        reasoning_probability=reasoning.final,
        sentences=[] if unscored else [scored(span) for span in spans],
    )


def score_parts(bundle: Bundle, pieces: Iterable[Piece], parts: Sequence[Part]) -> Scorer:
    """Score the given parts of a finished reply as one text."""
    scorer = Scorer(bundle)
    for piece in pieces:
        if piece.part in parts:
            scorer.push(piece)
    return scorer
