"""Guesses at the inverse of the probe's Hessian. They set the solver's speed, never its answer.

With every row at one p(1 - p), the Hessian is p(1 - p) Z'Z + strength I.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Preconditioner = Callable[[NDArray[Any]], NDArray[Any]]  # from a gradient to a direction

_SKETCH_RANK = 64
_CURVATURE = 0.2  # a typical p(1 - p)


def from_sketch(z: NDArray[Any], strength: float) -> Preconditioner:
    """For one fit: flattens the few directions that dominate activations to the weakest of them."""
    sample = z[:: -(-len(z) // _SKETCH_RANK)]
    sketch = (np.linalg.qr(z @ sample.T).Q.T @ z).astype(float)
    variances, axes = np.linalg.eigh(sketch @ sketch.T)
    floor = max(variances[0], 0) + strength / _CURVATURE
    damping = (axes / (variances + floor)) @ axes.T
    return lambda gradient: gradient - (damping @ (sketch @ gradient)) @ sketch


def from_spectrum(spectrum: NDArray[Any], strength: float, removed: NDArray[Any]) -> Preconditioner:
    """For features whose Z'Z is the diagonal `spectrum`, and weights orthogonal to `removed`."""
    inverse = 1 / (_CURVATURE * spectrum + strength)
    scaled = removed * inverse
    coupling = np.linalg.inv(scaled @ removed.T)
    return lambda gradient: inverse * gradient - (coupling @ (scaled @ gradient)) @ scaled
