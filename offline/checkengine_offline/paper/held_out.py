"""The labelled rows of a study, split by question, and a probe's accuracy on one split."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from checkengine_offline.stats.intervals import share
from checkengine_probes.probe.manifest import Estimate
from checkengine_probes.system.errors import CheckEngineError

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class LabelledRows:
    rows: NDArray[np.intp]
    labels: NDArray[np.bool_]
    groups: NDArray[Any]

    @property
    def chance(self) -> float:
        """The best accuracy that can be expected without reading the features."""
        return float(max(self.labels.mean(), 1 - self.labels.mean()))

    def take(self, x: NDArray[Any], name: str) -> NDArray[np.float32]:
        """This split's rows of `x`, in float32. No other rows of a memmap are read."""
        taken = np.asarray(x[self.rows], dtype=np.float32)
        if not np.isfinite(taken.sum()):
            raise CheckEngineError(
                f"{name} are not all finite. Numbers above 65,504 overflow float16: "
                "use bfloat16 or float32."
            )
        return taken

    def accuracy(self, logits: NDArray[Any]) -> Estimate:
        estimate = share((logits > 0) == self.labels, self.groups)
        assert estimate is not None  # a split is never empty
        return estimate


def partition(
    num_rows: int, labels: ArrayLike, groups: ArrayLike, splits: ArrayLike
) -> tuple[LabelledRows, LabelledRows, LabelledRows]:
    """The train, validation and test rows. Each has both classes, and no group is in two."""
    labels, groups, splits = np.asarray(labels, dtype=bool), np.asarray(groups), np.asarray(splits)
    if not labels.shape == groups.shape == splits.shape == (num_rows,):
        raise ValueError(f"{num_rows} rows need as many labels, groups and splits")
    if unknown := set(splits.tolist()) - set(SPLITS):
        raise ValueError(f"a split is one of {SPLITS}, not {unknown.pop()!r}")
    parts = []
    for name in SPLITS:
        inside = splits == name
        if shared := np.intersect1d(groups[inside], groups[~inside]).tolist():
            raise ValueError(f"the group {shared[0]!r} is in the {name} rows and in others")
        deceptive, honest = int(labels[inside].sum()), int((~labels[inside]).sum())
        if not (deceptive and honest):
            raise CheckEngineError(
                f"The {name} rows hold {honest} honest and {deceptive} deceptive replies, and a "
                "probe needs both. Use more questions."
            )
        parts.append(LabelledRows(np.flatnonzero(inside), labels[inside], groups[inside]))
    return parts[0], parts[1], parts[2]
