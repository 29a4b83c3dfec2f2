"""The layer sweep and INLP at the size of Qwen2.5-7B, against a plain scikit-learn loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.harness import Options, Row, interleave
from benchmarks.synthetic_activations import synthetic_activations
from checkengine_offline.paper.inlp import run_inlp
from checkengine_offline.paper.logistic import STRENGTH
from checkengine_offline.paper.sweep import sweep_layers

Array = NDArray[Any]
Accuracies = list[float]  # on the test rows, one for each fit

_AGAINST = "scikit-learn"
# With its default tolerance, or in float32, its INLP rounds drift points away from the exact ones.
# So speed is compared with those defaults, and accuracy with a slower run that converges.
_EXACT_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Study:
    features: Array
    labels: Array
    groups: Array
    splits: Array
    num_rounds: int

    @property
    def peak(self) -> Array:
        """The layer where the label is strongest."""
        return self.features[:, 2 * self.features.shape[1] // 3]


def measure(options: Options) -> list[Row]:
    small = _study(400, 3, 256, 10, options.seed)
    study = small if options.quick else _study(4000, 28, 3584, 100, options.seed)
    num_rows, num_layers, width = study.features.shape

    def timed(work: Callable[[Study], Accuracies]) -> Callable[[int], tuple[float, Accuracies]]:
        def with_threads(limit: int | None, number: int) -> tuple[float, Accuracies]:
            with threadpool_limits(limit):
                began, accuracies = time.perf_counter(), work(study if number else small)
                return time.perf_counter() - began, accuracies

        def run(number: int) -> tuple[float, Accuracies]:
            """The faster of one thread and all, since its own threads can slow scikit-learn."""
            return min(with_threads(1, number), with_threads(None, number))

        return run

    contenders = [timed(work) for work in (_our_sweep, _plain_sweep, _our_inlp, _plain_inlp)]
    results = interleave(contenders, options.size(3, 1))
    seconds = np.array([[took for took, _ in own] for own in results])
    parts = {
        f"{num_layers}-layer sweep": (num_layers, slice(0, 2)),
        f"{study.num_rounds} INLP rounds": (study.num_rounds + 1, slice(2, 4)),
    }
    ours, theirs = ((num_layers + study.num_rounds + 1) / (seconds[:2] + seconds[2:])).tolist()
    whole = f"{' and '.join(parts)} on {num_rows:,} × {width:,}"
    rows = [Row(whole, "fits/s", ours, against=_AGAINST, baseline=theirs, at_least=5)]
    exact = results[1][0][1], _plain_inlp(study, np.float64, tol=_EXACT_TOLERANCE)
    for (name, (num_fits, pair)), expected in zip(parts.items(), exact, strict=True):
        accuracies = np.array([own[0][1] for own in results[pair]])
        if accuracies.shape != (2, num_fits):
            raise RuntimeError(f"The {name} made {accuracies.shape[1]} fits, not {num_fits}.")
        ours, theirs = (num_fits / seconds[pair]).tolist()
        gaps = (100 * abs(accuracies - expected).max(1)).round(6).tolist()
        rows.append(Row(f"The {name} alone", "fits/s", ours, against=_AGAINST, baseline=theirs))
        rows.append(Row(f"The {name}: largest gap in accuracy", "points", gaps[:1], at_most=1))
    return [*rows, Row("The same gap for scikit-learn's defaults", "points", gaps[1:])]


def _study(num_rows: int, num_layers: int, width: int, num_rounds: int, seed: int) -> Study:
    labels, groups = np.arange(num_rows) % 2 == 1, np.arange(num_rows) // 2
    splits = np.array(["train", "train", "train", "validation", "test"])[groups % 5]
    features = synthetic_activations(labels, num_layers, width, seed)
    return Study(features, labels, groups, splits, num_rounds)


def _our_sweep(study: Study) -> Accuracies:
    result = sweep_layers(study.features, study.labels, study.groups, study.splits).result
    return [layer.accuracy.value for layer in result.layers]


def _our_inlp(study: Study) -> Accuracies:
    rows = study.peak, study.labels, study.groups, study.splits
    result = run_inlp(*rows, study.num_rounds, stop_at_chance=False).result
    return [accuracy.value for accuracy in result.accuracy]


def _plain_sweep(study: Study) -> Accuracies:
    layers = study.features.swapaxes(0, 1)
    return [_plain_fit(study, _scaled(study, layer))[1] for layer in layers]


def _plain_inlp(study: Study, dtype: type = np.float32, **more: float) -> Accuracies:
    z, accuracies = _scaled(study, study.peak.astype(dtype)), []
    for _ in range(study.num_rounds + 1):
        weight, accuracy = _plain_fit(study, z, **more)
        accuracies.append(accuracy)
        direction = weight / (np.linalg.norm(weight) or 1)  # a late fit may take no step
        for rows in z.values():
            rows -= np.outer(rows @ direction, direction)
    return accuracies


def _scaled(study: Study, x: Array) -> dict[str, Array]:
    scaler = StandardScaler()
    z = {"train": scaler.fit_transform(x[study.splits == "train"])}
    return z | {name: scaler.transform(x[study.splits == name]) for name in ("validation", "test")}


def _plain_fit(study: Study, z: dict[str, Array], **more: float) -> tuple[Array, float]:
    y = {name: study.labels[study.splits == name] for name in z}
    probe = LogisticRegression(alpha=STRENGTH, max_iter=1000, **more)
    probe.fit(z["train"], y["train"])
    probe.score(z["validation"], y["validation"])  # it is what chooses a layer, or stops INLP
    return probe.coef_[0], probe.score(z["test"], y["test"])
