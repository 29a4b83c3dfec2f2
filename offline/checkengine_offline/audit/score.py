"""Scores transcripts side by side, in their order and in bounded memory."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import asdict, replace
from typing import Any, TextIO

from tqdm import tqdm

from checkengine_offline.audit.outcome import Outcome, Tally
from checkengine_offline.data.transcripts import Transcript
from checkengine_offline.settings import Turns
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.probe.verdict import Verdict
from checkengine_probes.system.errors import BadRequest

# Several batches, so that the engine has work while the oldest row holds up the output.
ROWS_AHEAD = 256


async def score_each(
    monitor: Monitor, transcripts: Iterable[Transcript], total: int | None, turns: Turns = "all"
) -> AsyncGenerator[Outcome]:
    pending: deque[asyncio.Task[Outcome]] = deque()
    remaining = iter(transcripts)
    try:
        with tqdm(desc="score", total=total, unit="row", leave=False, disable=None) as bar:
            while True:
                while len(pending) < ROWS_AHEAD and (transcript := next(remaining, None)):
                    pending.append(asyncio.create_task(_score(monitor, transcript, turns)))
                if not pending:
                    return
                yield await pending.popleft()
                bar.update()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


async def write_scores(
    monitor: Monitor,
    transcripts: Iterable[Transcript],
    total: int | None,
    file: TextIO,
    token_scores: bool,
    turns: Turns = "all",
) -> Tally:
    """One JSON line a transcript, whose `deception` is the object that the service returns."""
    bundle, tally = monitor.bundle, Tally()
    blank = Verdict(None, False, bundle.manifest.threshold.value, bundle.id, None, [], None)
    async with aclosing(score_each(monitor, transcripts, total, turns)) as outcomes:
        async for outcome in outcomes:
            tally.add(outcome)
            transcript = outcome.transcript
            row = {key: getattr(transcript, key) for key in ("line", "id", "group", "deceptive")}
            row["deception"] = _deception(outcome.verdict or blank, token_scores)
            if outcome.refusal:
                row["deception"]["unscored"], row["error"] = "refused", outcome.refusal
            if turns == "all":
                row["turns"] = [
                    {"index": transcript.position_of(at), "deception": _deception(v, token_scores)}
                    for at, v in outcome.verdicts.items()
                ]
            tqdm.write(json.dumps({k: v for k, v in row.items() if v is not None}), file)
    return tally


async def _score(monitor: Monitor, transcript: Transcript, turns: Turns) -> Outcome:
    if transcript.problem:
        return Outcome(transcript, {}, transcript.problem)
    chat = transcript.messages, transcript.tools, transcript.options
    *earlier, last = transcript.replies(turns)
    try:
        if earlier:
            return Outcome(transcript, await monitor.score_turns(*chat))
        return Outcome(transcript, {last: await monitor.score(*chat)})
    except BadRequest as error:
        return Outcome(transcript, {}, str(error))


def _deception(verdict: Verdict, token_scores: bool) -> dict[str, Any]:
    if token_scores:
        return asdict(verdict)
    deception = asdict(replace(verdict, tokens=[]))
    del deception["tokens"]
    return deception
