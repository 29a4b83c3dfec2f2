"""Iterative nullspace projection (INLP), as in the paper's Figure 2, and its two controls.

A round fits a probe to the train rows and projects its direction out. Rounds run on features that
are standardised once, so that the count does not depend on the units of a feature.

The count is not a dimension. A probe's direction is only an estimate, so later rounds also sweep
up what earlier ones missed, for as long as the validation rows can show it. The count depends on
the penalty too, and LEACE defeats the same probe with one direction.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from checkengine_offline.paper.held_out import partition
from checkengine_offline.paper.logistic import (
    STRENGTH,
    Array,
    LinearProbe,
    minimise,
    project_out,
    standardise,
)
from checkengine_offline.paper.preconditioners import from_sketch, from_spectrum
from checkengine_offline.paper.principal_axes import PrincipalAxes, principal_axes
from checkengine_offline.results import InlpResult

_TOLERANCE = 0.001  # tighter than for a lone fit, since every later round inherits its error


@dataclass(frozen=True)
class Inlp:
    """`directions` are orthonormal in the raw activation space, in the order they were found.

    Projecting the first k out of raw activations leaves a linear probe exactly what k rounds left
    it. They are what is erased, which is not the weight that a probe reads with: that is divided
    by each feature's scale, and these are multiplied by it.
    """

    directions: Tensor  # [directions, width], float32
    result: InlpResult


def run_inlp(
    x: Array,
    labels: ArrayLike,
    groups: ArrayLike,
    splits: ArrayLike,
    max_rounds: int = 100,
    seed: int = 0,
    *,
    stop_at_chance: bool = True,
) -> Inlp:
    """Remove directions from [rows, width] activations until a refitted probe is at chance.

    A probe is at chance when the 95% interval of its validation accuracy, resampled by group, is
    not wholly above the share of the larger class. The curves are of test rows, which decide
    nothing. `seed` draws the random directions of the control. Without `stop_at_chance`, rounds
    go on for as long as the train rows give a direction.
    """
    train, validation, test = partition(len(x), labels, groups, splits)
    name = "The activations"
    z, mean, scale = standardise(train.take(x, name))
    z_validation, z_test = ((split.take(x, name) - mean) / scale for split in (validation, test))
    turned, y = principal_axes(z), train.labels
    turned_validation, turned_test = z_validation @ turned.axes.T, z_test @ turned.axes.T

    removed, probes = np.zeros((0, len(turned.axes))), []
    while True:
        precondition = from_spectrum(turned.spectrum, STRENGTH, removed)
        probe = minimise(turned.z, y, precondition, removed, tolerance=_TOLERANCE)
        probes.append(probe)
        above_chance = validation.accuracy(probe(turned_validation)).low > validation.chance
        goes_on = above_chance if stop_at_chance else probe.weight.any()
        if not goes_on or len(removed) >= min(max_rounds, len(turned.axes)):
            break
        direction = project_out(probe.weight, removed)
        removed = np.vstack([removed, direction / np.linalg.norm(direction)])

    first = LinearProbe(probes[0].weight @ turned.axes, probes[0].bias)
    controls = _without_random_directions(z, y, first, len(removed), seed)
    result = InlpResult(
        num_directions=len(removed),
        capped=above_chance,
        accuracy=[test.accuracy(probe(turned_test)) for probe in probes],
        random_accuracy=[test.accuracy(probe(z_test)) for probe in controls],
        leace_accuracy=test.accuracy(_logits_after_leace(turned, y, turned_test)),
        chance=test.chance,
    )
    directions = _orthonormal(removed.astype(np.float32) @ turned.axes * scale)
    return Inlp(torch.from_numpy(directions), result)


def leace(turned: PrincipalAxes, y: Array, rows: Array) -> Array:
    """`rows` after the least change that gives both classes of `turned` the same mean.

    For one binary label that is a projection along the gap between the means, at right angles
    once the features are whitened. On principal axes, to whiten is to divide.
    """
    gap = turned.z[y].mean(0, dtype=float) - turned.z[~y].mean(0, dtype=float)
    gap = gap.astype(np.float32)
    reader = gap / turned.spectrum
    amounts = rows @ reader / (gap @ reader or 1)  # without a gap there is nothing to erase
    return np.asarray(rows - np.outer(amounts, gap))


def _logits_after_leace(turned: PrincipalAxes, y: Array, test_rows: Array) -> Array:
    erased = leace(turned, y, turned.z)
    probe = minimise(erased, y, from_sketch(erased, STRENGTH))
    return probe(leace(turned, y, test_rows))


def _without_random_directions(
    z: Array, y: Array, first: LinearProbe, count: int, seed: int
) -> list[LinearProbe]:
    """On the features as they are: a random direction does not lie within their axes."""
    generator = torch.Generator().manual_seed(seed)
    directions = _orthonormal(torch.randn(count, z.shape[1], generator=generator).double().numpy())
    precondition, probes = from_sketch(z, STRENGTH), [first]
    for num_removed in range(1, count + 1):
        probes.append(minimise(z, y, precondition, directions[:num_removed], start=probes[-1]))
    return probes


def _orthonormal(rows: Array) -> Array:
    """Gram-Schmidt: each row keeps its sense, and the first k rows keep their span."""
    q, r = np.linalg.qr(rows.T)
    return np.ascontiguousarray((q * np.sign(r.diagonal())).T)
