"""Features turned onto their principal axes, where many fits to them are cheap.

A turn changes no L2 probe. It leaves the features uncorrelated, and no wider than they are tall.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

_NOISE = 1e-6  # of the largest eigenvalue: float32 cannot tell a smaller one from 0


@dataclass(frozen=True)
class PrincipalAxes:
    axes: NDArray[Any]  # [axes, width], orthonormal
    z: NDArray[Any]  # [rows, axes]: the features along them
    spectrum: NDArray[Any]  # [axes]: their sums of squares


def principal_axes(z: NDArray[Any]) -> PrincipalAxes:
    """Of centred [rows, width] features, from the smaller of Z'Z and ZZ'."""
    wide = len(z) < z.shape[1]
    values, vectors = eigh(z @ z.T if wide else z.T @ z, driver="evd")
    first = np.searchsorted(values, _NOISE * values[-1], side="right")
    spectrum, vectors = values[first:], vectors[:, first:]
    if not wide:
        return PrincipalAxes(vectors.T, z @ vectors, spectrum)
    lengths = np.sqrt(spectrum)
    return PrincipalAxes((vectors / lengths).T @ z, vectors * lengths, spectrum)
