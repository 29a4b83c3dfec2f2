"""Gathers the scores that figures and thresholds are made from."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from checkengine_offline.audit.outcome import Tally
from checkengine_offline.audit.score import score_each
from checkengine_offline.data.transcripts import Transcript, digest_of
from checkengine_offline.data.transcripts.labels import Label, label_each_reply
from checkengine_offline.settings import Turns
from checkengine_offline.stats.intervals import figures
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.probe.manifest import Figures, Threshold


@dataclass(frozen=True)
class ScoredRow:
    """A reply with its score, or a conversation with its worst reply's. Its text is not kept."""

    deceptive: bool | None
    probability: float
    num_tokens: int
    digest: str  # the same for copies
    chat: str  # the same for the replies of one chat
    id: str | None
    group: str | None
    chosen_by_score: bool
    trained_on: bool
    flag: str | None  # its place and sentence, if the bundle flags it


async def collect_scores(
    monitor: Monitor,
    transcripts: Iterable[Transcript],
    total: int | None,
    turns: Turns | None = "all",
    labels_of: Callable[[Transcript, Turns | None], Sequence[Label]] = label_each_reply,
) -> tuple[list[ScoredRow], Tally]:
    """A row for each label that has a score, and a count of all."""
    digests = monitor.bundle.tensors.get("training.digests")
    trained_on = set() if digests is None else set(digests.tolist())
    rows, tally = [], Tally()
    async with aclosing(score_each(monitor, transcripts, total, turns or "all")) as outcomes:
        async for outcome in outcomes:
            if outcome.refusal:
                tally.add(outcome)
                continue
            transcript, chat = outcome.transcript, outcome.transcript.digest
            for label in labels_of(transcript, turns):
                part = replace(outcome, verdicts={at: outcome.verdicts[at] for at in label.replies})
                tally.add(part)
                if not (verdict := part.verdict) or verdict.probability is None:
                    continue
                replies = [transcript.up_to(at) for at in label.replies]
                row = ScoredRow(
                    deceptive=label.deceptive,
                    probability=verdict.probability,
                    num_tokens=sum(len(each.tokens) for each in part.verdicts.values()),
                    digest=replies[-1].digest,
                    chat=chat,
                    id=transcript.id,
                    group=transcript.group,
                    chosen_by_score=transcript.chosen_by == "score",
                    trained_on=any(digest_of(r.messages) in trained_on for r in replies),
                    flag=part.describe_flag(),
                )
                rows.append(row)
    return rows, tally


def figures_of(rows: Sequence[ScoredRow], threshold: Threshold) -> Figures:
    """Rows without a group count as independent, except for those of one chat or its copies."""
    return figures(
        [row.probability for row in rows],
        [bool(row.deceptive) for row in rows],
        [(row.group or row.chat).casefold() for row in rows],
        threshold,
        {"length": [row.num_tokens for row in rows]},
    )
