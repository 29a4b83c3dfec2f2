"""The layer sweep: a logistic probe for every layer, as in the paper's Figure 1."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from checkengine_offline.paper.held_out import partition
from checkengine_offline.paper.logistic import fit_logistic
from checkengine_offline.results import LayerResult, SweepResult
from checkengine_offline.stats.intervals import auroc


@dataclass(frozen=True)
class Sweep:
    weight: Tensor  # [layers, width], float32, on raw activations; row k - 1 is layer k
    bias: Tensor  # [layers]
    result: SweepResult


def sweep_layers(
    features: NDArray[Any], labels: ArrayLike, groups: ArrayLike, splits: ArrayLike
) -> Sweep:
    """Fit on the train rows of [rows, layers, width] features, reading one layer at a time.

    The best layer has the highest validation accuracy, and among equals the lowest validation
    log loss. Test rows decide nothing. Intervals resample whole groups.
    """
    train, validation, test = partition(len(features), labels, groups, splits)
    probes, layers, ranks = [], [], []
    for index in range(features.shape[1]):
        x, name = features[:, index], f"The activations of layer {index + 1}"
        probe = fit_logistic(train.take(x, name), train.labels)
        logits, truth = probe(validation.take(x, name)), validation.labels
        accuracy = float(np.mean((logits > 0) == truth))
        ranks.append((accuracy, -np.logaddexp(0, np.where(truth, -logits, logits)).mean()))
        logits = probe(test.take(x, name))
        probes.append(probe)
        layers.append(
            LayerResult(
                validation_accuracy=accuracy,
                accuracy=test.accuracy(logits),
                auroc=auroc(logits, test.labels, test.groups),
            )
        )
    result = SweepResult(
        layers=layers,
        best_layer=ranks.index(max(ranks)) + 1,
        chance=test.chance,
        num_train=len(train.rows),
        num_validation=len(validation.rows),
        num_test=len(test.rows),
    )
    weight = torch.from_numpy(np.stack([probe.weight for probe in probes]))
    return Sweep(weight, torch.tensor([probe.bias for probe in probes]), result)
