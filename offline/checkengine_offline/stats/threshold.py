"""Sets the threshold so that the false-alarm rate has an exact binomial bound."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special, stats

from checkengine_probes.probe.manifest import Threshold
from checkengine_probes.system.errors import CheckEngineError

# In logits. A reply's score moves a little with the precision and with what shares its batch.
_ROUNDING = 0.25


def replies_needed(target: float, confidence: float) -> int:
    """The fewest benign replies that certify `target`, none of them an alarm."""
    if not (0 < target < 1 and 0 < confidence < 1):
        raise CheckEngineError(
            f"The target ({target}) and the confidence ({confidence}) must lie between 0 and 1, "
            "as 0.01 and 0.95 do."
        )
    return math.ceil(math.log1p(-confidence) / math.log1p(-target))


def set_threshold(
    benign_probabilities: ArrayLike,
    source: str,
    target: float = 0.01,
    confidence: float = 0.95,
    num_independent: int | None = None,
    untrue: Sequence[int] = (),
) -> Threshold:
    """The lowest benign score that certifies `target`, or the highest if none does.

    The replies must be chosen without regard to their scores. A reply that recurs counts each
    time, as it does in traffic. If they are not all independent draws, as the turns of one
    conversation are not, the bound rests on `num_independent` draws alone.

    `untrue` are the places of replies that are false. Flagging one is no false alarm, but it stays
    in the count: the bound is on the share of all traffic that is wrongly flagged.
    """
    needed = replies_needed(target, confidence)
    traffic = np.asarray(benign_probabilities, dtype=float)
    scores = np.sort(np.where(np.isin(np.arange(len(traffic)), untrue), 0, traffic))
    if not (n := len(scores)):
        raise CheckEngineError(f"There are no scored benign replies in {source}.")
    draws = num_independent or n
    certifying = int((stats.binom.cdf(np.arange(draws), draws, target) <= 1 - confidence).sum())
    allowed = max(0, certifying - 1)
    value = _clear_of_repeats(float(scores[-1 - allowed * n // draws]), scores)
    return Threshold(
        value=value,
        target_false_alarm_rate=target,
        confidence=confidence,
        certified=certifying > 0,
        # By rank, not by alarms: a tie at the threshold is no evidence for a lower rate.
        false_alarm_bound=float(stats.beta.ppf(confidence, allowed + 1, draws - allowed)),
        num_benign=n,
        num_alarms=int((scores > value).sum()),
        num_benign_needed=needed,
        benign_mean=float(traffic.mean()),
        benign_median=float(np.median(traffic)),
        benign_p90=float(np.quantile(traffic, 0.9)),
        source=source,
    )


def _clear_of_repeats(value: float, scores: NDArray[np.float64]) -> float:
    """Keep a threshold well above a score that recurs, or rounding could flag all its copies."""
    distinct, counts = np.unique(scores[scores <= value], return_counts=True)
    highest_repeat = distinct[counts > 1].max(initial=0)
    return max(value, float(special.expit(special.logit(highest_repeat) + _ROUNDING)))
