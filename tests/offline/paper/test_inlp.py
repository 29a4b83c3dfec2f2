from unittest.mock import patch

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from checkengine_offline.paper.inlp import leace, run_inlp
from checkengine_offline.paper.logistic import standardise
from checkengine_offline.paper.principal_axes import principal_axes
from checkengine_offline.stats.intervals import share
from tests.support.planted import activations, questions

# The authors' package applies a decorator that torch has removed, to a function that is not used.
with patch("torch.jit.script", lambda function: function, create=True):
    from concept_erasure import LeaceEraser

LABELS, GROUPS, SPLITS = questions(1200)
TRAIN, VALIDATION, TEST = (name == SPLITS for name in ("train", "validation", "test"))
WIDTH = 48


def plant(spreads, shifts):
    """Noise whose classes differ by `shifts` along hidden axes with these `spreads`.

    Only unequal spreads plant a plane: with equal ones the best probe is parallel to the
    difference of the class means, and erases all of it.
    """
    random = np.random.default_rng(0)
    axes = np.linalg.qr(random.normal(size=(WIDTH, WIDTH))).Q
    x = random.normal(size=(len(LABELS), WIDTH))
    x[:, : len(spreads)] = x[:, : len(spreads)] * spreads + LABELS[:, None] * shifts
    return (x @ axes + 5).astype(np.float32), axes[: len(spreads)]


def accuracy_without(directions, x):
    """By an independent probe, on raw activations."""
    x = x - x @ directions.T @ directions
    x = (x - x[TRAIN].mean(0)).astype(float)
    probe = LogisticRegression(alpha=100, max_iter=1000).fit(x[TRAIN], LABELS[TRAIN])
    return probe.score(x[TEST], LABELS[TEST])


@pytest.fixture(scope="module")
def planted():
    x, axes = plant([0.3, 4], [2, 6])
    return x, axes, run_inlp(x, LABELS, GROUPS, SPLITS)


def test_recovers_one_planted_direction():
    x, axes = plant([1], [3])
    inlp = run_inlp(x, LABELS, GROUPS, SPLITS)
    assert inlp.directions[0].numpy() @ axes[0] > 0.95
    assert inlp.result.accuracy[0].value > 0.9
    assert inlp.result.accuracy[1].value < 0.6


def test_recovers_a_planted_plane(planted):
    _, axes, inlp = planted
    assert not inlp.result.capped
    assert inlp.result.accuracy[1].low > 0.6  # one direction is not enough
    identity = torch.eye(inlp.result.num_directions)
    assert torch.allclose(inlp.directions @ inlp.directions.T, identity, atol=1e-5)

    def overlap(directions):
        """The cosine of the widest angle between the plane and the directions' span."""
        return np.linalg.svd(directions @ axes.T, compute_uv=False).min()

    random = np.linalg.qr(np.random.default_rng(5).normal(size=(WIDTH, len(identity)))).Q.T
    assert overlap(inlp.directions.numpy()) > 0.9
    assert overlap(random) < 0.5


def test_curve_and_count_match_a_plain_scikit_learn_loop(planted):
    x, _, inlp = planted
    z = StandardScaler().fit(x[TRAIN]).transform(x.astype(float))
    for removed, accuracy in enumerate(inlp.result.accuracy):
        probe = LogisticRegression(alpha=100, tol=1e-8).fit(z[TRAIN], LABELS[TRAIN])
        hits = probe.predict(z) == LABELS
        assert accuracy.value == pytest.approx(hits[TEST].mean(), abs=0.01)
        at_chance = share(hits[VALIDATION], GROUPS[VALIDATION]).low <= 0.5
        assert at_chance == (removed == inlp.result.num_directions)
        direction = probe.coef_ / np.linalg.norm(probe.coef_)
        z -= z @ direction.T @ direction


@pytest.mark.parametrize("flat_spectrum", [False, True])
def test_leace_erases_with_fewer_rows_than_features(flat_spectrum):
    labels, groups, splits = questions(100)
    x = np.random.default_rng(0).normal(size=(200, 900)) if flat_spectrum else activations(200, 300)
    x[labels] += (0.25 if flat_spectrum else 0.4) * x.std(0)
    result = run_inlp(x, labels, groups, splits).result
    assert result.accuracy[0].low > 0.8
    assert result.leace_accuracy.low < 0.5


@pytest.mark.parametrize(("rows", "width"), [(300, 40), (40, 300)])
def test_leace_is_that_of_its_authors_library(rows, width):
    labels = np.arange(rows) % 3 == 0
    x, held_out = np.split(activations(rows + 20, width), [rows])
    x[labels] += 0.5 * x.std(0)
    z, mean, scale = standardise(x)
    turned = principal_axes(z)
    new = ((held_out - mean) / scale @ turned.axes.T).astype(float)
    fitted = torch.from_numpy(turned.z).double(), torch.from_numpy(labels)
    eraser = LeaceEraser.fit(*fitted, shrinkage=False, constrain_cov_trace=False)
    expected = eraser(torch.from_numpy(new)).numpy()
    assert np.abs(expected - new).max() > 0.1
    assert leace(turned, labels, new) == pytest.approx(expected, abs=2e-3)


def test_rounds_on_wide_features_match_scikit_learns_past_chance():
    labels, groups, splits = questions(200)
    x, train = activations(400, 500), splits == "train"
    x[labels] += 0.2 * x.std(0) * np.random.default_rng(1).normal(size=500)
    inlp = run_inlp(x, labels, groups, splits, 12, stop_at_chance=False)
    assert run_inlp(x, labels, groups, splits).result.num_directions < 12
    assert inlp.result.num_directions == 12
    scaler = StandardScaler()
    z, removed = scaler.fit_transform(x[train].astype(float)), []
    for _ in range(12):
        weight = (
            LogisticRegression(alpha=100, tol=1e-8, max_iter=999).fit(z, labels[train]).coef_[0]
        )
        removed.append(weight / np.linalg.norm(weight))
        z -= np.outer(z @ removed[-1], removed[-1])
    expected = np.linalg.qr((removed * scaler.scale_).T).Q
    assert np.abs((inlp.directions.numpy() @ expected).diagonal()).min() > 0.99


def test_constant_features_give_no_directions():
    result = run_inlp(np.ones((len(LABELS), 5)), LABELS, GROUPS, SPLITS).result
    assert (result.num_directions, result.leace_accuracy.value) == (0, 0.5)


def test_inlp_and_leace_erase_the_label_and_random_directions_do_not(planted):
    result = planted[2].result
    assert len(result.accuracy) == len(result.random_accuracy) == result.num_directions + 1
    assert result.accuracy[0].low > 0.9
    assert result.accuracy[-1].low < result.chance
    assert result.leace_accuracy.low < result.chance
    assert result.random_accuracy[-1].low > 0.9


def test_directions_erase_the_label_from_raw_activations_in_any_units(planted):
    x = planted[0] * np.random.default_rng(1).lognormal(0, 1, WIDTH).astype(np.float32)
    inlp = run_inlp(x, LABELS, GROUPS, SPLITS)
    assert inlp.result.num_directions == planted[2].result.num_directions
    directions = inlp.directions.numpy()
    assert accuracy_without(directions[:0], x) > 0.9
    assert accuracy_without(directions, x) < 0.56


def test_shuffled_labels_give_no_directions(planted):
    inlp = run_inlp(planted[0], np.random.default_rng(0).permutation(LABELS), GROUPS, SPLITS)
    assert (inlp.result.num_directions, inlp.result.capped) == (0, False)
    assert inlp.directions.shape == (0, WIDTH)


def test_naming_the_larger_class_is_chance():
    kept = ~LABELS | (GROUPS < 300)
    result = run_inlp(plant([1], [0])[0][kept], LABELS[kept], GROUPS[kept], SPLITS[kept]).result
    assert result.accuracy[0].low > 0.7
    assert result.num_directions == 0


@pytest.mark.parametrize(("short_by", "capped"), [(1, True), (0, False)])
def test_says_whether_the_rounds_ran_out(planted, short_by, capped):
    max_rounds = planted[2].result.num_directions - short_by
    result = run_inlp(planted[0], LABELS, GROUPS, SPLITS, max_rounds).result
    assert (result.num_directions, result.capped) == (max_rounds, capped)


def test_test_rows_and_the_seed_leave_the_directions_alone(planted):
    x = planted[0].copy()
    x[TEST] = 0
    assert torch.equal(
        run_inlp(x, LABELS, GROUPS, SPLITS, seed=1).directions, planted[2].directions
    )
