"""Sets the threshold so that the false-alarm rate has an exact binomial bound."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from checkengine_probes.probe.manifest import Threshold
from checkengine_probes.system.errors import CheckEngineError


def replies_needed(target: float, confidence: float) -> int:
    """The fewest benign replies that certify `target`, none of them an alarm."""
    if not (0 < target < 1 and 0 < confidence < 1):
        raise CheckEngineError(
            f"The target ({target}) and the confidence ({confidence}) must lie between 0 and 1, "
            "as 0.01 and 0.95 do."
        )
    return math.ceil(math.log1p(-confidence) / math.log1p(-target))


def set_threshold(
    benign_probabilities: ArrayLike, source: str, target: float = 0.01, confidence: float = 0.95
) -> Threshold:
    """The lowest benign score that certifies `target`, or the highest if none does.

    The replies must be independent, and chosen without regard to their scores.
    """
    needed = replies_needed(target, confidence)
    scores = np.sort(np.asarray(benign_probabilities, dtype=float))
    if not (n := len(scores)):
        raise CheckEngineError(f"There are no scored benign replies in {source}.")
    certifying = int((stats.binom.cdf(np.arange(n), n, target) <= 1 - confidence).sum())
    allowed = max(0, certifying - 1)
    value = float(scores[-1 - allowed])
    return Threshold(
        value=value,
        target_false_alarm_rate=target,
        confidence=confidence,
        certified=certifying > 0,
        # By rank, not by alarms: a tie at the threshold is no evidence for a lower rate.
        false_alarm_bound=float(stats.beta.ppf(confidence, allowed + 1, n - allowed)),
        num_benign=n,
        num_alarms=int((scores > value).sum()),
        num_benign_needed=needed,
        benign_mean=float(scores.mean()),
        benign_median=float(np.median(scores)),
        benign_p90=float(np.quantile(scores, 0.9)),
        source=source,
    )
