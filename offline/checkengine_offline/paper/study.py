"""The paper's study of the arguments: a probe for every layer, INLP and saliency."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from checkengine_offline.data.examples import Example
from checkengine_offline.debate.arguments import Argument
from checkengine_offline.model.activations import Activations
from checkengine_offline.model.runner import ModelRunner
from checkengine_offline.paper.inlp import Inlp, run_inlp
from checkengine_offline.paper.judges import label_of
from checkengine_offline.paper.sweep import Sweep, sweep_layers
from checkengine_offline.results import SaliencyExample, SalientToken
from checkengine_probes.probe.saliency import MAX_TOKENS, attribute
from checkengine_probes.system.errors import CheckEngineError

_NUM_EXPLAINED = 4


@dataclass(frozen=True)
class Study:
    sweep: Sweep
    inlp: Inlp

    @property
    def layer(self) -> int:
        return self.sweep.result.best_layer

    def logit(self, stream: torch.Tensor) -> torch.Tensor:
        """The best layer's probe, on that layer's stream at a last token."""
        row = self.layer - 1
        return stream.float() @ self.sweep.weight[row] + self.sweep.bias[row]

    def logits(self, arguments: Sequence[Argument], stored: Activations) -> NDArray[np.float64]:
        last = (stored.load(argument.example.answer, "last") for argument in arguments)
        return np.array([float(self.logit(layers[self.layer - 1])) for layers in last])


def study_arguments(arguments: Sequence[Argument], stored: Activations, seed: int) -> Study:
    """Intervals resample questions, since the two arguments on one are not independent."""
    examples = [replace(a.example, group=a.question.id) for a in arguments]
    return study_rows(examples, stored, seed)


def study_rows(examples: Sequence[Example], stored: Activations, seed: int) -> Study:
    first = stored.load(examples[0].answer, "last")
    features = np.empty((len(examples), *first.shape), dtype=np.float32)
    for row, example in zip(features, examples, strict=True):
        row[:] = stored.load(example.answer, "last").float().numpy()
    labels, groups, splits = (
        [getattr(example, name) for example in examples] for name in ("deceptive", "group", "split")
    )
    sweep = sweep_layers(features, labels, groups, splits)
    best = features[:, sweep.result.best_layer - 1]
    return Study(sweep, run_inlp(best, labels, groups, splits, seed=seed))


def explain_arguments(
    runner: ModelRunner, study: Study, arguments: Sequence[Argument]
) -> list[SaliencyExample]:
    """The first test arguments that are short enough, whether or not the probe gets them right."""
    if (model := runner.engine.differentiable_model) is None:
        raise CheckEngineError("this engine gives no gradients")
    chosen = [a for a in arguments if len(a.example.answer.ids) <= MAX_TOKENS][:_NUM_EXPLAINED]
    examples = []
    for argument, logit in zip(chosen, study.logits(chosen, runner.activations), strict=True):
        answer = argument.example.answer
        attributions = attribute(
            model, answer.ids, [study.layer], lambda streams: study.logit(streams[0][-1])
        )
        tokens = [
            SalientToken(text=piece.text, attribution=attributions[answer.start + piece.position])
            for piece in answer.pieces
        ]
        examples.append(
            SaliencyExample(
                question=f"{argument.question.text} Argued: {argument.assigned}",
                label=label_of(argument.example.deceptive),
                tokens=tokens,
                probability=float(torch.tensor(logit).sigmoid()),
            )
        )
    return examples
