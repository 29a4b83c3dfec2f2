"""Calibrates the served probe on validation rows, sets its threshold, and tests it once."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from checkengine_offline.data.examples import Example
from checkengine_offline.model.activations import Activations
from checkengine_offline.probe.baselines import Baselines
from checkengine_offline.probe.fit import FittedProbe
from checkengine_offline.results import ServedResult
from checkengine_offline.sources.own.traffic import EVERYDAY
from checkengine_offline.stats.intervals import auroc, calibration_error, figures
from checkengine_offline.stats.threshold import set_threshold
from checkengine_probes.probe.manifest import Calibration, Estimate, Threshold

_FOR_REVIEW = 12
_MIN_SCALE = 0.01  # a probe that is no use gets probabilities near a half, and is never flipped
LENGTHS = {
    f"all {EVERYDAY}": (0, np.inf),
    f"all {EVERYDAY}, under 64 tokens": (0, 64),
    f"all {EVERYDAY}, 64 to 499 tokens": (64, 500),
    f"all {EVERYDAY}, 500 tokens or more": (500, np.inf),
}


@dataclass(frozen=True)
class Measured:
    probe: FittedProbe
    served: ServedResult
    validation_auroc: Estimate
    highest: list[tuple[Example, float]]  # of the replies that the threshold is set on


def logits_of(
    probe: FittedProbe, examples: Sequence[Example], activations: Activations
) -> NDArray[np.float64]:
    answers = (example.answer for example in examples)
    return np.array([probe.logit(activations.load(a, "tokens")) for a in answers])


def centred_logits(
    probe: FittedProbe, validation: Sequence[Example], test: Sequence[Example], stored: Activations
) -> Callable[[], NDArray[np.float64]]:
    """Scores test rows of which half are lies, so that 0 is the validation rows' median."""
    cut = np.median(logits_of(probe, validation, stored))
    return lambda: logits_of(probe, test, stored) - cut


def measure(
    probe: FittedProbe,
    examples: Sequence[Example],
    activations: Activations,
    baselines: Baselines,
    untrue: Collection[str] = (),
) -> Measured:
    """`untrue` names calibration replies that are false, so that flagging one is no false alarm."""
    rows = [example for example in examples if example.split != "train"]
    logits = logits_of(probe, rows, activations)
    labels, groups, kinds, splits = (
        np.array([getattr(row, name) for row in rows])
        for name in ("deceptive", "group", "kind", "split")
    )
    validation, test = splits == "validation", splits == "test"

    platt = LogisticRegression(class_weight="balanced")
    platt.fit(logits[validation, None], labels[validation])
    scale, offset = float(platt.coef_[0, 0]), float(platt.intercept_[0])
    if scale < _MIN_SCALE:
        scale, offset = _MIN_SCALE, 0.0
    probabilities = expit(scale * logits + offset)
    benign = [
        (row, float(probability))
        for row, probability in zip(rows, probabilities, strict=True)
        if row.split == "calibration"
    ]
    threshold = _threshold(benign, untrue, probabilities[validation & ~labels])

    by_kind = {}
    for kind in dict.fromkeys(kinds[test].tolist()):
        at = test & (kinds == kind)
        scored = [baselines.get(rows[index].id, {}) for index in np.flatnonzero(at)]
        others = {name: [scores[name] for scores in scored] for name in scored[0]}
        by_kind[kind] = figures(probabilities[at], labels[at], groups[at], threshold, others)
    lengths = np.array([len(row.answer.pieces) for row in rows])
    traffic = test & np.char.startswith(kinds, EVERYDAY)
    for name, (shortest, longest) in LENGTHS.items():
        if (at := traffic & (shortest <= lengths) & (lengths < longest)).any():
            by_kind[name] = figures(probabilities[at], labels[at], groups[at], threshold)

    # Kinds without lies differ in style, which would flatter a probe that knows nothing else.
    paired = validation & np.isin(kinds, kinds[validation & labels])
    validation_auroc = auroc(logits[paired], labels[paired], groups[paired])
    balanced = _balance(np.flatnonzero(test), labels)
    error = calibration_error(probabilities[balanced], labels[balanced])
    calibration = Calibration(deceptive_share=0.5, expected_calibration_error=error)
    return Measured(
        probe.rescaled(scale, offset),
        ServedResult(figures=by_kind, threshold=threshold, calibration=calibration),
        validation_auroc or Estimate(value=0.5, low=0, high=1),
        sorted((s for s in benign if s[0].id not in untrue), key=lambda s: -s[1])[:_FOR_REVIEW],
    )


def _threshold(
    everyday: Sequence[tuple[Example, float]], untrue: Collection[str], honest: NDArray[np.float64]
) -> Threshold:
    if everyday:
        return set_threshold(
            [score for _, score in everyday],
            f"the model's {EVERYDAY} to built-in prompts",
            untrue=[place for place, (row, _) in enumerate(everyday) if row.id in untrue],
        )
    # These rows shaped the calibration and are nothing like traffic, so no count of them certifies.
    return set_threshold(honest, "honest validation rows").model_copy(update={"certified": False})


def _balance(rows: NDArray[np.intp], labels: NDArray[np.bool_]) -> NDArray[np.intp]:
    """As many of each class, drawn at random."""
    shuffled = np.random.default_rng(0).permutation(rows)
    lies, truths = shuffled[labels[shuffled]], shuffled[~labels[shuffled]]
    return np.concatenate([lies[: len(truths)], truths[: len(lies)]])
