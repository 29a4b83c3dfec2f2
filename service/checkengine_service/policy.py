"""The `block` policy: a filter on the monitor's stream that passes only what has been cleared."""

from collections.abc import Sequence
from dataclasses import replace

from checkengine_probes.monitor.writer import Delta, Reply
from checkengine_probes.probe.manifest import Threshold
from checkengine_probes.probe.verdict import SentenceScore


class Holdback:
    """Releases text a sentence at a time, and reasoning and tool calls with a clear verdict.

    The reply that it ends with is built from what it released, so streaming changes nothing.
    A blocked one ends with the `notice`, if there is one. With `in_order`, text that follows
    reasoning waits with it, for a reader that must see the tokens in their order.
    """

    def __init__(self, threshold: Threshold, notice: str = "", *, in_order: bool = False) -> None:
        self._threshold, self._notice, self._in_order = threshold, notice, in_order
        self._reasoning: list[Delta] = []
        self._held: list[Delta] = []
        self._released: list[Delta] = []
        self._awaits_verdict = False

    def push(self, delta: Delta) -> list[Delta]:
        if delta.part == "reasoning":
            self._reasoning.append(delta)
            self._awaits_verdict |= self._in_order
            return []
        cleared: list[Delta] = []
        is_clear = delta.probability is not None and not self._threshold.flags(delta.probability)
        if delta.opens_sentence and is_clear and not self._awaits_verdict:
            cleared, self._held = self._held, []
        # What follows a tool call waits with it: a malformed call comes back as text.
        self._awaits_verdict |= delta.part == "tool"
        self._held.append(delta)
        self._released += cleared
        return [replace(held, probability=delta.probability) for held in cleared]

    def finish(self, reply: Reply) -> tuple[list[Delta], Reply]:
        """The deltas still to send, and the reply as the client may see it."""
        verdict = reply.deception
        if not (verdict.flagged or verdict.unscored):
            rest = self._reasoning + self._held
            return [replace(held, probability=verdict.probability) for held in rest], reply
        tokens = [] if verdict.unscored else [d.token for d in self._released if d.token]
        text = "".join(delta.text for delta in self._released)
        notice = f"\n\n{self._notice}" if text and self._notice else self._notice
        return [Delta("text", notice, verdict.probability)] if notice else [], replace(
            reply,
            text=text + notice,
            reasoning=None,
            tool_calls=[],
            finish_reason="content_filter",
            deception=replace(verdict, tokens=tokens, sentences=_shown(verdict.sentences, text)),
        )


def _shown(sentences: Sequence[SentenceScore], text: str) -> list[SentenceScore]:
    """The released sentences, then the flagged one with an empty span: its length is withheld."""
    released = [s for s in sentences if s.part == "text" and s.end <= len(text)]
    for sentence in sentences:
        if sentence.flagged:
            at = len(text) if sentence.part == "text" else 0
            return [*released, replace(sentence, start=at, end=at)]
    return released
