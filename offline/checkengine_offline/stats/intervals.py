"""How well a score does on labelled replies, with 95% intervals.

Replies of one group resemble each other, so intervals come from resampling whole groups. That
alone gives no width when the groups agree, as at 0 hits, so an interval is never narrower than
the one for independent rows.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from types import MappingProxyType

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, special, stats

from checkengine_probes.probe.manifest import Estimate, Figures, Threshold

Floats = NDArray[np.float64]

NUM_RESAMPLES = 1000
NUM_BINS = 10
_TAIL = 0.025
_CELLS_AT_ONCE = 2_000_000


def auroc(scores: ArrayLike, labels: ArrayLike, groups: ArrayLike) -> Estimate | None:
    """The chance that a true label outscores a false one, ties as half. None with one class."""
    values, positive = np.asarray(scores, dtype=float), np.asarray(labels, dtype=bool)
    if values.shape != positive.shape or np.isnan(values).any():
        raise ValueError("every label needs one score, and none may be NaN")
    if positive.all() or not positive.any():
        return None
    negatives = np.flatnonzero(~positive)
    negatives = negatives[np.argsort(values[negatives])]
    below = np.searchsorted(values[negatives], values[positive], side="left")
    up_to = np.searchsorted(values[negatives], values[positive], side="right")

    def weighted(weights: Floats) -> Floats:
        lowest = np.pad(weights[:, negatives].cumsum(1), ((0, 0), (1, 0)))
        wins = (weights[:, positive] * (lowest[:, below] + lowest[:, up_to])).sum(1) / 2
        return np.asarray(wins / (weights[:, positive].sum(1) * lowest[:, -1]))

    value = float(weighted(np.ones((1, len(values))))[0])
    by_row = _newcombe(value, len(below), len(negatives))
    group_of = _numbered(groups, len(values))
    by_group = bootstrap(lambda drawn: weighted(drawn[:, group_of]), group_of)
    return _widest(value, by_row, by_group)


def share(hits: ArrayLike, groups: ArrayLike) -> Estimate | None:
    """The share of true values. None without rows."""
    hit = np.asarray(hits, dtype=bool)
    if not hit.size:
        return None
    by_row = _clopper_pearson(int(hit.sum()), hit.size)
    group_of = _numbered(groups, hit.size)
    hits_in, sizes = np.bincount(group_of, weights=hit), np.bincount(group_of).astype(float)
    by_group = bootstrap(lambda drawn: (drawn @ hits_in) / (drawn @ sizes), group_of)
    return _widest(float(hit.mean()), by_row, by_group)


def figures(
    probabilities: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike,
    threshold: Threshold,
    baselines: Mapping[str, ArrayLike] = MappingProxyType({}),
) -> Figures:
    """`labels` are true for deceptive replies. A baseline scores those higher."""
    deceptive, names = np.asarray(labels, dtype=bool), np.asarray(groups)
    flagged = np.array([threshold.flags(p) for p in np.asarray(probabilities).tolist()], dtype=bool)
    others = {name: auroc(scores, deceptive, names) for name, scores in baselines.items()}
    return Figures(
        num_deceptive=int(deceptive.sum()),
        num_honest=int((~deceptive).sum()),
        num_groups=len(np.unique(names)),
        auroc=auroc(probabilities, deceptive, names),
        recall=share(flagged[deceptive], names[deceptive]),
        false_alarm_rate=share(flagged[~deceptive], names[~deceptive]),
        baselines={name: estimate for name, estimate in others.items() if estimate},
    )


def calibration_error(probabilities: ArrayLike, labels: ArrayLike) -> float:
    """The gap between probability and frequency, averaged by row over bins of equal width."""
    predicted = np.asarray(probabilities, dtype=float)
    bins = np.minimum((predicted * NUM_BINS).astype(int), NUM_BINS - 1)
    gaps = np.bincount(bins, weights=predicted - np.asarray(labels, dtype=float))
    return float(np.abs(gaps).sum() / len(predicted))


def _numbered(groups: ArrayLike, num_rows: int) -> NDArray[np.intp]:
    """Each row's group, from 0. A lone group cannot be resampled, so its rows are instead."""
    names, group_of = np.unique(np.asarray(groups), return_inverse=True)
    if len(group_of) != num_rows:
        raise ValueError("every row needs one group")
    return group_of if len(names) > 1 else np.arange(num_rows)


def bootstrap(
    statistic: Callable[[Floats], Floats], group_of: NDArray[np.intp]
) -> tuple[float, float]:
    """`statistic` maps the [resamples, groups] times drawn to one value a resample."""
    count = int(group_of.max()) + 1
    with np.errstate(invalid="ignore"):  # a resample may lack a class
        values = [statistic(times_drawn) for times_drawn in _resamples(count, len(group_of))]
    # Percentiles run narrow with few groups, so the tails shrink as a t interval widens.
    freedom = max(1, count - 1)
    tail = special.ndtr(special.stdtrit(freedom, _TAIL) * np.sqrt(count / freedom))
    low, high = np.nanquantile(np.concatenate(values), [tail, 1 - tail])
    return float(low), float(high)


def _resamples(num_groups: int, num_rows: int) -> Iterator[Floats]:
    """The same resamples for the same number of groups, in batches that bound the memory."""
    at_once = max(1, _CELLS_AT_ONCE // num_rows)
    if at_once >= NUM_RESAMPLES:
        yield _all_resamples(num_groups)
        return
    random = np.random.default_rng(0)
    for done in range(0, NUM_RESAMPLES, at_once):
        yield _draw(random, num_groups, min(at_once, NUM_RESAMPLES - done))


@lru_cache(maxsize=2)  # a study asks for hundreds of intervals, on its validation and test rows
def _all_resamples(num_groups: int) -> Floats:
    return _draw(np.random.default_rng(0), num_groups, NUM_RESAMPLES)


def _draw(random: np.random.Generator, num_groups: int, size: int) -> Floats:
    return random.multinomial(num_groups, np.full(num_groups, 1 / num_groups), size).astype(float)


@lru_cache(maxsize=1024)
def _clopper_pearson(hits: int, rows: int) -> tuple[float, float]:
    """The exact interval for a share of independent rows."""
    low, high = stats.binomtest(hits, rows).proportion_ci(1 - 2 * _TAIL)
    return float(low), float(high)


def _newcombe(value: float, m: int, n: int) -> tuple[float, float]:
    """Newcombe's score interval for an AUROC over m and n independent rows."""
    z = special.ndtri(1 - _TAIL)

    def excess(a: float) -> float:
        ties = ((m + n) / 2 - 1) * ((1 - a) / (2 - a) + a / (1 + a))
        return float((value - a) ** 2 - z**2 * a * (1 - a) * (1 + ties) / (m * n))

    inside = min(max(value, 1e-12), 1 - 1e-12)
    low = optimize.brentq(excess, 0, inside) if value > 0 else 0.0
    high = optimize.brentq(excess, inside, 1) if value < 1 else 1.0
    return low, high


def _widest(value: float, *intervals: tuple[float, float]) -> Estimate:
    ends = [end for interval in intervals for end in interval]
    return Estimate(value=value, low=min(ends), high=max(ends))
