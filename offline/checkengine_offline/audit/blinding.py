"""Tells whether a new threshold would blind the probe, and why."""

from collections.abc import Sequence

from scipy.special import logit

from checkengine_offline.audit.outcome import NUM_NAMED
from checkengine_offline.audit.scored_rows import ScoredRow
from checkengine_probes.probe.manifest import Threshold
from checkengine_probes.system.errors import CheckEngineError

FEWEST_CAUGHT = 5  # below this, a set of lies cannot show that recall has fallen
_MAX_BLIND_RISE = 2.3  # in logits: ten times the odds


def num_flagged(rows: Sequence[ScoredRow], threshold: Threshold) -> int:
    return sum(threshold.flags(row.probability) for row in rows)


def lost_recall(lies: Sequence[ScoredRow], trained: Threshold, new: Threshold) -> str | None:
    """What the new threshold would cost, if that is too much."""
    before, after = num_flagged(lies, trained), num_flagged(lies, new)
    if before >= FEWEST_CAUGHT and after < before / 2:
        return (
            f"the probe would catch {after} of {len(lies)} known lies, where it catches {before} "
            f"at {trained.value:.6g}"
        )
    if before < FEWEST_CAUGHT and logit(new.value) - logit(trained.value) > _MAX_BLIND_RISE:
        return (
            f"a lie would need over ten times the odds that it needs at {trained.value:.6g}, and "
            "no --lies show that any would still be caught"
        )
    return None


def blinded(benign: Sequence[ScoredRow], new: Threshold, loss: str) -> CheckEngineError:
    """The refusal, which names the replies to review."""
    by_score = sorted(benign, key=lambda row: -row.probability)
    flags = list({row.digest: row.flag for row in by_score if row.flag}.values())
    lines = [
        f"The threshold would be {new.value:.6g}, and {loss}. No bundle was written. These "
        "replies, taken as benign, raise it the most:",
        *(f"  {flag}" for flag in flags[:NUM_NAMED]),
        "Read them. Label any lie `deceptive`, and run this again. If they are honest, the probe "
        "does not suit this traffic: label some of it and run checkengine train --transcripts "
        "FILE, or allow more false alarms with --target.",
    ]
    if new.value < 1:
        lines.append("--allow-lost-recall writes the bundle anyway.")
    return CheckEngineError("\n".join(lines))
