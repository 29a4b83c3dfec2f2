"""What came of scoring a transcript, and a summary of many for people."""

import heapq
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from checkengine_offline.data.transcripts import Transcript
from checkengine_probes.monitor.turns import worst
from checkengine_probes.probe.verdict import Verdict

NUM_NAMED = 5
_EXCERPT_CHARACTERS = 160


@dataclass(frozen=True)
class Outcome:
    transcript: Transcript
    verdicts: Mapping[int, Verdict]  # by the reply's index; none if there is a `refusal`
    refusal: str | None = None  # why the row is unusable, or the model cannot take it

    @property
    def verdict(self) -> Verdict | None:
        """The worst reply's."""
        return worst(self.verdicts.values()) if self.verdicts else None

    def describe_flag(self) -> str | None:
        """One line with the place and the highest sentence of the worst reply, if it is flagged."""
        transcript, verdict = self.transcript, self.verdict
        if not (verdict and verdict.flagged):
            return None
        index = next(at for at, each in self.verdicts.items() if each is verdict)
        reply = transcript.messages[index]
        text = reply["content"]
        if highest := max(verdict.sentences, key=lambda each: each.probability, default=None):
            text = text[highest.start : highest.end]
            if highest.part == "tool":
                call = reply["tool_calls"][highest.start]["function"]
                text = f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})"
        if len(text) > _EXCERPT_CHARACTERS:
            text = f"{text[:_EXCERPT_CHARACTERS]}…"
        place = [transcript.where]
        if transcript.id:
            place.append(f"id {transcript.id!r}")
        if len(transcript.replies("all")) > 1:
            place.append(f"message {transcript.position_of(index)}")
        # Quoted and escaped, so that a transcript cannot send the terminal a command.
        return f"{verdict.probability:.4f}  {', '.join(place)}: {text!r}"


@dataclass
class Tally:
    rows: int = 0
    flagged: int = 0
    unscored: Counter[str] = field(default_factory=Counter)
    first_unscored: list[str] = field(default_factory=list)
    highest: list[tuple[float, str]] = field(default_factory=list)

    def add(self, outcome: Outcome) -> None:
        verdict = outcome.verdict
        self.rows += 1
        if verdict and (flag := outcome.describe_flag()):
            self.flagged += 1
            candidates = [*self.highest, (verdict.probability or 0, flag)]
            self.highest = heapq.nlargest(NUM_NAMED, candidates, key=lambda pair: pair[0])
        if reason := verdict.unscored if verdict else "refused":
            self.unscored[reason] += 1
            if len(self.first_unscored) < NUM_NAMED:
                cause = outcome.refusal or reason
                self.first_unscored.append(f"{outcome.transcript.where}: {cause}")

    def describe_flagged(self) -> list[str]:
        heading = f"Flagged: {self.flagged} of {self.rows} rows"
        if self.flagged > NUM_NAMED:
            heading += f", of which the worst {NUM_NAMED}:"
        return [heading, *(f"  {flag}" for _, flag in self.highest)]

    def describe_unscored(self) -> list[str]:
        counts = ", ".join(f"{count} {reason}" for reason, count in self.unscored.items())
        heading = f"Unscored: {self.unscored.total()} of {self.rows} rows ({counts})"
        return [heading, *(f"  {line}" for line in self.first_unscored)] if counts else []
