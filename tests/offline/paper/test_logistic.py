import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from checkengine_offline.paper.logistic import fit_logistic, minimise, project_out, standardise
from checkengine_offline.paper.preconditioners import from_sketch, from_spectrum
from checkengine_offline.paper.principal_axes import principal_axes
from checkengine_probes.system.errors import CheckEngineError
from tests.support.planted import activations


def problem(rows, width, seed=0, deceptive_share=0.5):
    random = np.random.default_rng(seed)
    x = activations(rows, width, seed)
    y = random.permutation(rows) < max(1, deceptive_share * rows)
    x[y] += 0.3 * x.std(0) * random.normal(size=width)
    return x, y


def reference(z, y, strength):
    solver = LogisticRegression(alpha=strength, solver="newton-cholesky", tol=1e-10)
    return solver.fit(np.asarray(z, dtype=float), y)


def assert_matches_scikit_learn(x, y, strength):
    scaler = StandardScaler()
    z = scaler.fit_transform(x.astype(float))
    expected = reference(z, y, strength)
    probe = fit_logistic(x, y, strength)
    error = probe.weight * scaler.scale_ - expected.coef_[0]
    assert np.linalg.norm(error) <= 0.011 * np.linalg.norm(expected.coef_) + 1e-5
    assert np.abs(expit(probe(x)) - expected.predict_proba(z)[:, 1]).max() < 0.02


@pytest.mark.parametrize(("rows", "width"), [(100, 300), (600, 100)])
@pytest.mark.parametrize("strength", [1, 100])
def test_matches_scikit_learn_on_wide_and_tall_data(rows, width, strength):
    assert_matches_scikit_learn(*problem(rows, width), strength)


@given(
    rows=st.integers(3, 80),
    width=st.integers(1, 40),
    seed=st.integers(0, 999),
    deceptive_share=st.floats(0.02, 0.6),
    strength=st.sampled_from([0.1, 1, 100, 10_000]),
)
def test_matches_scikit_learn_at_any_shape(rows, width, seed, deceptive_share, strength):
    assert_matches_scikit_learn(*problem(rows, width, seed, deceptive_share), strength)


@pytest.mark.parametrize("warm", [False, True])
def test_removing_directions_equals_fitting_projected_features(warm):
    x, y = problem(200, 80)
    z = standardise(x)[0]
    precondition = from_sketch(z, 100)
    first = minimise(z, y, precondition)
    removed = np.linalg.qr(np.array([first.weight, z[0], z[1]], dtype=float).T).Q.T
    expected = reference(project_out(z, removed), y, 100).coef_[0]
    probe = minimise(z, y, precondition, removed, start=first if warm else None)
    assert np.linalg.norm(probe.weight - expected) < 0.011 * np.linalg.norm(expected)


@given(rows=st.integers(3, 80), width=st.integers(1, 80), seed=st.integers(0, 999))
def test_a_fit_on_principal_axes_is_the_same_probe(rows, width, seed):
    x, y = problem(rows, width, seed)
    x[-1], x[:, 1::7] = x[0], 3  # a repeated row and constant features lower the rank
    z = standardise(x)[0]
    turned = principal_axes(z)
    removed = np.zeros((0, len(turned.axes)))
    probe = minimise(turned.z, y, from_spectrum(turned.spectrum, 100, removed))
    expected = reference(z, y, 100).coef_[0]
    error = np.linalg.norm(probe.weight @ turned.axes - expected)
    assert error <= 0.011 * np.linalg.norm(expected) + 1e-5


def test_is_repeatable_and_leaves_its_input_alone():
    x, y = problem(100, 50)
    before = x.copy()
    assert np.array_equal(fit_logistic(x, y).weight, fit_logistic(x, y).weight)
    assert np.array_equal(x, before)


def test_constant_features_get_no_weight():
    x, y = problem(99, 10)
    x[:, 0], x[:, 1] = 0, 1234.567
    weight = fit_logistic(x, y).weight
    assert not weight[:2].any()
    assert weight[2:].all()
    assert expit(fit_logistic(x[:, :2], y)(x[:, :2])) == pytest.approx(y.mean())


def test_refuses_one_class_and_features_that_are_not_finite():
    x, y = problem(20, 5)
    with pytest.raises(CheckEngineError, match="both honest and deceptive"):
        fit_logistic(x, np.ones_like(y))
    x[3, 2] = np.inf
    with pytest.raises(CheckEngineError, match="not finite"):
        fit_logistic(x, y)
