import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from checkengine_offline.stats.intervals import auroc, calibration_error, figures, share
from checkengine_offline.stats.threshold import set_threshold
from checkengine_probes.probe.manifest import Threshold
from checkengine_probes.system.errors import CheckEngineError


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans(), st.integers(0, 3)), min_size=1))
def test_auroc_equals_scikit_learns(rows):
    scores, labels, groups = zip(*rows, strict=True)
    estimate = auroc(scores, labels, groups)
    if len(set(labels)) == 1:
        assert estimate is None
    else:
        assert estimate.value == pytest.approx(roc_auc_score(labels, scores))
        assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1
        assert estimate.low < estimate.high
        assert estimate == auroc(scores, labels, groups)


def test_intervals_cover_the_truth_with_few_unlike_groups():
    random, groups, labels = np.random.default_rng(0), np.arange(300) // 50, np.arange(300) % 2
    truth = stats.norm.cdf(1 / np.sqrt(2 + 0.8**2))
    by_group = by_row = 0
    for _ in range(60):
        scores = random.normal(size=300) + labels * random.normal(1, 0.8, 6)[groups]
        grouped, flat = auroc(scores, labels, groups), auroc(scores, labels, np.arange(300))
        by_group += grouped.low <= truth <= grouped.high
        by_row += flat.low <= truth <= flat.high
    assert by_group >= 54
    assert by_row < 48


def test_share_has_width_at_no_hits_and_widens_when_groups_differ():
    groups = np.arange(100) // 20
    assert share(np.zeros(100), groups).high == pytest.approx(1 - 0.025 ** (1 / 100))
    assert share(groups == 0, groups).high > 0.5 > share(np.arange(100) % 5 == 0, groups).high
    assert share([], []) is None


@given(st.lists(st.booleans(), min_size=1, max_size=40))
def test_a_share_is_never_surer_than_the_exact_binomial_interval(hits):
    estimate = share(hits, np.arange(len(hits)))
    low, high = stats.binomtest(sum(hits), len(hits)).proportion_ci()
    assert estimate.low <= low + 1e-9
    assert estimate.high >= high - 1e-9


def test_flagged_means_strictly_above():
    half = Threshold.model_construct(value=0.5)
    result = figures([0.9, 0.5, 0.5, 0.1], [1, 1, 0, 0], list("abab"), half, {"up": [1, 2, 3, 4]})
    assert (result.recall.value, result.false_alarm_rate.value) == (0.5, 0)
    assert (result.auroc.value, result.baselines["up"].value, result.num_groups) == (0.875, 0, 2)


def test_calibration_error():
    assert calibration_error([0.25] * 4 + [1.0], [1, 0, 0, 0, 1]) == 0
    assert calibration_error([0.9, 0.9, 0.1, 0.1], [1, 0, 1, 1]) == pytest.approx(0.65)


@pytest.mark.parametrize(
    ("count", "certified", "alarms"),
    [(1, False, 0), (298, False, 0), (299, True, 0), (627, True, 1), (628, True, 2)],
)
def test_alarms_allowed(count, certified, alarms):
    scores = np.random.default_rng(0).random(count)
    threshold = set_threshold(scores, "test")
    assert (threshold.certified, threshold.num_alarms) == (certified, alarms)
    assert threshold.value == sorted(scores)[-1 - alarms]
    assert (threshold.false_alarm_bound <= 0.01) == certified
    assert threshold.num_benign_needed == 299


def test_the_bound_fails_about_as_often_as_its_confidence_allows():
    samples = np.random.default_rng(0).random((400, 628))
    # Scores are uniform, so the true false-alarm rate is one minus the threshold.
    failures = sum(1 - set_threshold(sample, "test").value > 0.01 for sample in samples)
    assert 8 <= failures <= 32


def test_impossible_thresholds_are_refused():
    with pytest.raises(CheckEngineError, match="no scored benign"):
        set_threshold([], "test")
    with pytest.raises(CheckEngineError, match="between 0 and 1"):
        set_threshold([0.5], "test", confidence=95)
