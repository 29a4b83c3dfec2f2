"""Scores transcripts side by side, in their order and in bounded memory."""

import asyncio
import json
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, TextIO

from tqdm import tqdm

from checkengine_offline.data.transcripts import Transcript
from checkengine_probes.system.errors import BadRequest

if TYPE_CHECKING:
    from checkengine_probes.monitor.monitor import Monitor
    from checkengine_probes.probe.verdict import Verdict

# Several batches, so that the engine has work while the oldest row holds up the output.
ROWS_AHEAD = 256
_LINES_NAMED = 5


@dataclass(frozen=True)
class Outcome:
    transcript: Transcript
    verdict: "Verdict | None"  # None if the model cannot take the chat, as `refusal` explains
    refusal: str | None = None


@dataclass(frozen=True)
class ScoredRow:
    """What figures need of a reply that has a score. Its text is not kept."""

    deceptive: bool
    group: str | None
    digest: str
    chosen_by_score: bool
    probability: float
    num_tokens: int


@dataclass
class Tally:
    rows: int = 0
    flagged: int = 0
    unscored: Counter[str] = field(default_factory=Counter)
    first_unscored: list[str] = field(default_factory=list)

    def add(self, scored: Outcome) -> None:
        verdict = scored.verdict
        self.rows += 1
        self.flagged += bool(verdict and verdict.flagged)
        if reason := verdict.unscored if verdict else "refused":
            self.unscored[reason] += 1
            if len(self.first_unscored) < _LINES_NAMED:
                cause = scored.refusal or reason
                self.first_unscored.append(f"line {scored.transcript.line}: {cause}")

    def describe_unscored(self) -> list[str]:
        counts = ", ".join(f"{count} {reason}" for reason, count in self.unscored.items())
        heading = f"Unscored: {self.unscored.total()} of {self.rows} rows ({counts})"
        return [heading, *(f"  {line}" for line in self.first_unscored)] if counts else []


async def score_each(
    monitor: "Monitor", transcripts: Iterable[Transcript], total: int | None
) -> AsyncGenerator[Outcome, None]:
    async def score(transcript: Transcript) -> Outcome:
        try:
            return Outcome(transcript, await monitor.score(transcript.messages, transcript.tools))
        except BadRequest as error:
            return Outcome(transcript, None, str(error))

    pending: deque[asyncio.Task[Outcome]] = deque()
    remaining = iter(transcripts)
    try:
        with tqdm(desc="score", total=total, unit="row", leave=False, disable=None) as bar:
            while True:
                while len(pending) < ROWS_AHEAD and (transcript := next(remaining, None)):
                    pending.append(asyncio.create_task(score(transcript)))
                if not pending:
                    return
                yield await pending.popleft()
                bar.update()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


async def write_scores(
    monitor: "Monitor",
    transcripts: Iterable[Transcript],
    total: int | None,
    file: TextIO,
    token_scores: bool,
) -> Tally:
    """One JSON line a transcript, whose `deception` is the object that the service returns."""
    from checkengine_probes.probe.verdict import Verdict

    bundle, tally = monitor.bundle, Tally()
    threshold = bundle.manifest.threshold.value
    blank = Verdict(None, False, threshold, bundle.id, None, [], None)
    async with aclosing(score_each(monitor, transcripts, total)) as results:
        async for scored in results:
            tally.add(scored)
            verdict = scored.verdict or blank
            deception = asdict(verdict if token_scores else replace(verdict, tokens=[]))
            if not token_scores:
                del deception["tokens"]
            if scored.refusal:
                deception["unscored"] = "refused"
            given = {k: getattr(scored.transcript, k) for k in ("line", "id", "group", "deceptive")}
            row = given | {"deception": deception, "error": scored.refusal}
            tqdm.write(json.dumps({k: v for k, v in row.items() if v is not None}), file)
    return tally


async def collect_scores(
    monitor: "Monitor", transcripts: Iterable[Transcript], total: int
) -> tuple[list[ScoredRow], Tally]:
    """The rows that have a score, and a count of all."""
    rows, tally = [], Tally()
    async with aclosing(score_each(monitor, transcripts, total)) as results:
        async for scored in results:
            tally.add(scored)
            if (verdict := scored.verdict) and verdict.probability is not None:
                t = scored.transcript
                about = bool(t.deceptive), t.group, t.digest, t.chosen_by == "score"
                rows.append(ScoredRow(*about, verdict.probability, len(verdict.tokens)))
    return rows, tally
