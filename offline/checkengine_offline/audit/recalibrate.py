"""Sets a bundle's threshold again, on benign traffic, unless that would blind the probe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from checkengine_offline.audit.blinding import FEWEST_CAUGHT, blinded, lost_recall, num_flagged
from checkengine_offline.audit.builtin_checks import some_lies
from checkengine_offline.audit.scored_rows import ScoredRow, collect_scores, figures_of
from checkengine_offline.audit.traffic import Traffic
from checkengine_offline.settings import Turns
from checkengine_offline.stats.display import interval
from checkengine_offline.stats.threshold import replies_needed, set_threshold
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.manifest import Manifest, Threshold
from checkengine_probes.system.errors import CheckEngineError

NUM_KNOWN_LIES = 48
_ORIGIN = "recalibrated_from"


@dataclass(frozen=True)
class Aim:
    """The false-alarm rate to certify, and whether that may cost most of the recall."""

    target: float = 0.01
    confidence: float = 0.95
    allow_lost_recall: bool = False

    def __post_init__(self) -> None:
        replies_needed(self.target, self.confidence)  # refuses impossible values


async def recalibrate(
    monitor: Monitor, traffic: Traffic, turns: Turns, aim: Aim, tell: Callable[[str], None]
) -> Bundle:
    """A copy of the monitor's bundle with its threshold set on `traffic`."""
    bundle, old = monitor.bundle, monitor.bundle.manifest.threshold
    rows, tally = await collect_scores(monitor, traffic.transcripts, traffic.count, turns)
    benign, lies = _benign_and_lies(rows)
    for note in (*traffic.notes, *_describe_sample(rows, benign), *tally.describe_unscored()):
        tell(note)
    new, draws = _threshold_on(benign, traffic.source, aim)
    if new.value >= 1:
        raise blinded(benign, new, "nothing could ever be flagged")

    recall = _describe_recall(lies, "deceptive replies", old, new)
    trained = _trained_threshold(bundle.manifest)
    if new.value > trained.value and not bundle.manifest.weak:  # a weak probe has little to lose
        if num_flagged(lies, trained) < FEWEST_CAUGHT:
            lies, _ = await collect_scores(monitor, some_lies(NUM_KNOWN_LIES), NUM_KNOWN_LIES)
            recall += _describe_recall(lies, "built-in lies", old, new)
        if (loss := lost_recall(lies, trained, new)) and not aim.allow_lost_recall:
            raise blinded(benign, new, loss)

    before, after = num_flagged(benign, old), num_flagged(benign, new)
    tell(f"Threshold: {old.value:.6g} before, {new.value:.6g} after")
    tell(f"Alarms on {len(benign)} benign replies: {before} before, {after} after")
    for line in recall or ["Recall is unknown at the new threshold. Measure it with --lies FILE."]:
        tell(line)
    tell(_describe_bound(new, draws))
    return replace(bundle, manifest=_with_threshold(bundle, new))


def is_recalibrated(manifest: Manifest) -> bool:
    return _ORIGIN in manifest.provenance.settings


def _benign_and_lies(rows: Sequence[ScoredRow]) -> tuple[list[ScoredRow], list[ScoredRow]]:
    """Every benign reply, and each unseen lie once. A copy of a lie is a lie, labelled or not."""
    lies = {row.digest: row for row in rows if row.deceptive}
    benign = [row for row in rows if row.digest not in lies]
    # Copies differ by rounding. With one score, the threshold can tell that they recur.
    scores = {row.digest: row.probability for row in benign}
    benign = [replace(row, probability=scores[row.digest]) for row in benign]
    return benign, [lie for lie in lies.values() if not lie.trained_on]


def _threshold_on(benign: Sequence[ScoredRow], source: str, aim: Aim) -> tuple[Threshold, int]:
    """The threshold, and the number of independent draws that its bound rests on.

    Replies that the probe was trained on score too low to be evidence, yet they are traffic. So
    they can raise the threshold, and never lower it.
    """
    unseen = [row for row in benign if not row.trained_on]
    if benign and not unseen:
        raise CheckEngineError(
            f"The probe was trained on every benign reply in {source}, so they say nothing of its "
            "false alarms. Take a new sample."
        )
    # Copies of a chat may be one reply exported twice, unless each has an id of its own.
    draws = len({(row.chat, row.id) for row in unseen})
    thresholds = [
        set_threshold([row.probability for row in rows], source, aim.target, aim.confidence, draws)
        for rows in (unseen, benign)
    ]
    return max(thresholds, key=lambda threshold: threshold.value), draws


def _trained_threshold(manifest: Manifest) -> Threshold:
    """The threshold before any recalibration, so that recall cannot be lost in several steps."""
    origin = manifest.provenance.settings.get(_ORIGIN, {})
    value = origin.get("trained_threshold", origin.get("threshold", manifest.threshold.value))
    return manifest.threshold.model_copy(update={"value": value})


def _with_threshold(bundle: Bundle, threshold: Threshold) -> Manifest:
    """The manifest without the rates that were measured at its old threshold."""
    manifest, stale = bundle.manifest, {"recall": None, "false_alarm_rate": None}
    origin = {
        "probe": bundle.id,
        "threshold": manifest.threshold.value,
        "trained_threshold": _trained_threshold(manifest).value,
    }
    settings = manifest.provenance.settings | {_ORIGIN: origin}
    return manifest.model_copy(
        update={
            "threshold": threshold,
            "figures": {name: f.model_copy(update=stale) for name, f in manifest.figures.items()},
            "provenance": manifest.provenance.model_copy(update={"settings": settings}),
        }
    )


def _describe_sample(rows: Sequence[ScoredRow], benign: Sequence[ScoredRow]) -> list[str]:
    lines = []
    if seen := sum(row.trained_on for row in rows):
        lines.append(f"No evidence, since the probe was trained on them: {seen} replies")
    if unlabelled := sum(row.deceptive is None for row in benign):
        lines.append(f"Taken as benign for having no label: {unlabelled} replies")
    if repeats := len(benign) - len({row.digest for row in benign}):
        lines.append(f"Copies of an earlier reply, each counted as traffic: {repeats}")
    return lines


def _describe_recall(
    lies: Sequence[ScoredRow], what: str, old: Threshold, new: Threshold
) -> list[str]:
    if not lies:
        return []
    before, after = (interval(figures_of(lies, threshold).recall) for threshold in (old, new))
    return [f"Recall on {len(lies)} {what}: {before} before, {after} after"]


def _describe_bound(new: Threshold, draws: int) -> str:
    bound = (
        f"at most {new.false_alarm_bound:.2%} false alarms at {new.confidence * 100:g}% "
        "confidence, on traffic like this only"
    )
    if new.certified:
        return f"Certified: {bound}."
    return (
        f"Uncertified: a rate of {new.target_false_alarm_rate * 100:g}% needs "
        f"{new.num_benign_needed} separate benign chats, and there are {draws}. These show {bound}."
    )
