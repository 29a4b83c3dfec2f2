"""Lays out a given reply as its model would have written it, token by token."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from checkengine_probes.chat.formats.calls import CallFormat
from checkengine_probes.chat.formats.reasoning import Reasoning
from checkengine_probes.chat.splitter import Part, Piece
from checkengine_probes.chat.vocabulary import Vocabulary


class Span(NamedTuple):
    part: Part
    text: str
    given: bool = True  # False for white space that is read, but is not in the reply's text


def reasoning_spans(thought: str, answer: str, tags: Reasoning, opened: bool) -> list[Span]:
    """What comes before `answer`, with the white space put back that other servers strip."""
    if not (thought or opened) and tags.optional:
        return []
    spans = []
    if not opened:
        spans += [
            Span("marker", tags.open),
            Span("reasoning", _unless_space(thought[:1], tags.pad)),
        ]
    if thought or not opened:
        spans += [Span("reasoning", thought + _unless_space(thought[-1:], tags.pad))]
    gap = Span("text", _unless_space(answer[:1], tags.gap), given=False)
    return [*spans, Span("marker", tags.close), gap]


def answer_spans(text: str, calls: Sequence[Mapping[str, Any]], written: CallFormat) -> list[Span]:
    """The text and then the tool calls."""
    blocks = written.blocks(calls)
    if not blocks:
        return [Span("text", text)]
    # What the model wrote between its calls was delivered at the end of its text.
    text = text.removesuffix(written.separator * (len(blocks) - 1))
    spans = [Span("text", text + written.lead if text[-1:].strip() else text)]
    for index, block in enumerate(blocks):
        if index:
            spans.append(Span("text", written.separator))
        spans.append(Span("marker", written.open))
        spans += [Span("tool", written.write(block)), Span("marker", written.close)]
    return spans


def pieces_of(spans: Sequence[Span], vocabulary: Vocabulary) -> list[Piece]:
    """One piece for each token of partly disarmed spans.

    The text between two markers is encoded whole, since a token may straddle a spelled-out tag.
    """
    chunks = [
        (span._replace(text=text), marker)
        for span in spans
        for text, marker in vocabulary.split(span.text)
    ]
    tokens: list[tuple[int, str, Part]] = []
    for is_plain, run in groupby(chunks, lambda chunk: chunk[1] is None):
        if is_plain:
            tokens += _plain_tokens([span for span, _ in run], vocabulary)
        else:
            tokens += [(marker, span.text, span.part) for span, marker in run if marker is not None]
    return [Piece(*token, position) for position, token in enumerate(tokens)]


def _plain_tokens(spans: Sequence[Span], vocabulary: Vocabulary) -> list[tuple[int, str, Part]]:
    text = "".join(span.text for span in spans)
    span_at = [span for span in spans for _ in span.text]
    tokens, start = [], 0
    for token, end in vocabulary.cut(text):
        parts = [span.part for span in span_at[start : max(end, start + 1)]]
        part: Part = next((part for part in reversed(parts) if part != "marker"), "marker")
        own = (
            text[at] for at in range(start, end) if span_at[at].part == part and span_at[at].given
        )
        tokens.append((token, "".join(own), part))
        start = end
    return tokens


def _unless_space(neighbour: str, space: str) -> str:
    return "" if neighbour.isspace() else space
