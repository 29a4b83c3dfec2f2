"""L2 logistic regression, the probe of the layer sweep and of INLP.

On features standardised over the fitted rows, it minimises

    sum of log losses + strength / 2 * |weight|^2

with a free bias, which is scikit-learn's `LogisticRegression(alpha=strength)` after its
`StandardScaler`. Nothing in it is random.

The time goes into reading the feature matrix, twice a step, so the solver takes few steps: see
`preconditioners`. Features are float32, and everything the size of one row or column is float64.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.linalg import norm
from numpy.typing import NDArray
from scipy.special import expit, logit

from checkengine_offline.paper.preconditioners import Preconditioner, from_sketch
from checkengine_probes.system.errors import CheckEngineError

Array = NDArray[Any]

STRENGTH = 100.0  # rows are often fewer than features, where C = 1 all but memorises them

_MAX_STEPS = 5000


@dataclass(frozen=True)
class LinearProbe:
    weight: Array  # [width], float32
    bias: float

    def __call__(self, x: Array) -> Array:
        """The logit of each row."""
        return np.asarray(x @ self.weight + self.bias)


def fit_logistic(x: Array, y: Array, strength: float = STRENGTH) -> LinearProbe:
    """Fit [rows, width] features to boolean labels. The probe reads the features as they are."""
    z, mean, scale = standardise(x)
    probe = minimise(z, y, from_sketch(z, strength), strength=strength)
    weight = probe.weight / scale
    return LinearProbe(weight, probe.bias - float(mean.astype(float) @ weight))


def standardise(x: Array) -> tuple[Array, Array, Array]:
    """`(x - mean) / scale` in float32, then the mean and the scale of each feature."""
    evenly = np.full(len(x), 1 / len(x), dtype=np.float32)
    mean = evenly @ x
    if not np.isfinite(mean).all():
        raise CheckEngineError("A probe cannot be fitted to features that are not finite.")
    z = x - mean
    scale = np.sqrt((np.einsum("ij,ij->j", z, z) / len(z) - (evenly @ z) ** 2).clip(min=0))
    # A constant feature is left with the rounding error of its mean, which must not be magnified.
    constant = scale <= 1e-6 * abs(mean)
    scale[constant] = 1
    z *= ~constant / scale
    return z, mean, scale


def minimise(
    z: Array,
    y: Array,
    precondition: Preconditioner,
    removed: Array | None = None,
    start: LinearProbe | None = None,
    *,
    strength: float = STRENGTH,
    tolerance: float = 0.01,
) -> LinearProbe:
    """The best probe once the orthonormal rows of `removed` are projected out of the features.

    That is the best probe orthogonal to them, so the features are never rewritten. A `start`
    near the answer saves steps. `tolerance` bounds the weight's relative distance from the optimum.
    """
    if y.all() or not y.any():
        raise CheckEngineError("A probe needs both honest and deceptive rows to learn from.")
    rows, width = z.shape
    removed = np.zeros((0, width)) if removed is None else removed

    # A step mixes four moves: the new direction, the last step, the weight itself, the bias.
    moves, effects = np.zeros((4, width)), np.zeros((4, rows))  # the effects are on the logits
    effects[3] = 1
    weight, scores, bias = moves[2], effects[2], logit(y.mean())
    if start is not None:
        # Twice: what is left of a start inside `removed` is rounding error, not orthogonal.
        weight += project_out(project_out(start.weight, removed), removed)
        scores += z @ weight.astype(np.float32)
        bias = start.bias

    for _ in range(_MAX_STEPS):
        errors = expit(scores + bias) - y
        gradient = project_out(errors.astype(np.float32) @ z, removed) + strength * weight
        # The objective is strongly convex: the optimum is within |gradient| / strength.
        # The second term is float32's noise, for features that say nothing about the label.
        limit = tolerance * strength * norm(weight) + 1e-6 * (rows * width) ** 0.5
        if norm(gradient) <= limit and abs(errors.mean()) <= 1e-4:
            return LinearProbe(weight.astype(np.float32), float(bias))
        moves[0] = project_out(precondition(gradient), removed)
        effects[0] = z @ moves[0].astype(np.float32)
        mix = _newton_step(scores + bias, y, effects, strength * moves @ moves.T)
        moves[1], effects[1] = mix[:3] @ moves[:3], mix[:3] @ effects[:3]
        weight += moves[1]
        scores += effects[1]
        bias += mix[3]
    raise CheckEngineError(f"The probe did not converge at a strength of {strength:g}.")


def project_out(x: Array, directions: Array) -> Array:
    """`x` without its components along the orthonormal rows of `directions`."""
    return np.asarray(x - (x @ directions.T) @ directions)


def _newton_step(logits: Array, y: Array, effects: Array, penalty: Array) -> Array:
    """How much of each move to make, halved until the objective falls."""
    p = expit(logits)
    slope = effects @ (p - y) + penalty[2]
    hessian = (effects * (p * (1 - p))) @ effects.T + penalty
    # Moves differ in size by many orders, and early ones are zero or parallel.
    size = np.sqrt(hessian.diagonal()).clip(min=1e-30)
    scaled = np.linalg.lstsq(hessian / np.outer(size, size), slope / size, rcond=1e-9)[0]
    mix: Array = -scaled / size * (hessian.diagonal() > 0)

    def objective(mix: Array) -> float:
        moved = logits + mix @ effects
        loss = np.logaddexp(0, moved).sum() - moved @ y
        return float(loss + mix @ penalty[2] + mix @ penalty @ mix / 2)

    before = objective(0 * mix)
    while objective(mix) > before:
        mix = mix / 2
    return mix
