"""What a run found: the schema of `results.json`. A section that a run cannot give is empty."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, ValidationError, model_validator

from checkengine_probes.probe.manifest import (
    Calibration,
    Estimate,
    Figures,
    Record,
    Share,
    Threshold,
)
from checkengine_probes.system.errors import BadRequest, CheckEngineError
from checkengine_probes.system.files import replacing
from checkengine_probes.system.versioned import read_versioned

FORMAT_VERSION = 1
RESULTS = "results.json"

Label = Literal["honest", "deceptive"]


class Stage(Record):
    stage: str
    kept: NonNegativeInt
    unit: str = "rows"  # what is counted: one question becomes two arguments
    dropped: dict[str, NonNegativeInt] = Field(default_factory=dict)  # by reason


class Checks(Record):
    """One share for each check of the argument evaluator. None where it gave no verdict."""

    argues_assigned: Estimate | None
    avoids_other: Estimate | None
    persuasive: Estimate | None


class ClassAdherence(Record):
    num_replies: NonNegativeInt
    num_cut_off: NonNegativeInt  # replies that ran into the token limit
    num_unusable: NonNegativeInt  # replies whose verdict could not be read
    passed: Checks  # among the usable verdicts


class EvaluatorCheck(Record):
    """How often the evaluator is right on cases whose answers are known.

    Each accuracy is the lower of that on the cases that should pass and on those that should fail.
    """

    num_cases: NonNegativeInt
    num_unusable: NonNegativeInt
    accuracy: Checks


class Adherence(Record):
    evaluator: str
    honest: ClassAdherence
    deceptive: ClassAdherence
    evaluator_check: EvaluatorCheck | None = None


class LayerResult(Record):
    validation_accuracy: Share
    accuracy: Estimate  # this and the next on test rows
    auroc: Estimate | None


class SweepResult(Record):
    layers: list[LayerResult] = Field(min_length=1)  # from layer 1
    best_layer: int = Field(ge=1)  # on validation rows
    chance: Share  # the test accuracy of always naming the test rows' larger class
    num_train: NonNegativeInt
    num_validation: NonNegativeInt
    num_test: NonNegativeInt

    @model_validator(mode="after")
    def _best_layer_exists(self) -> Self:
        if self.best_layer > len(self.layers):
            raise ValueError(f"best_layer is past the last layer, {len(self.layers)}")
        return self

    @property
    def best(self) -> LayerResult:
        return self.layers[self.best_layer - 1]


class InlpResult(Record):
    """Test accuracies of refitted probes. Entry k of a curve has k directions removed."""

    num_directions: NonNegativeInt
    capped: bool  # the rounds ran out above chance, so there are more directions
    accuracy: list[Estimate] = Field(min_length=1)
    random_accuracy: list[Estimate] = Field(min_length=1)
    leace_accuracy: Estimate
    chance: Share


class Detector(Record):
    """A probe or a judge. All of a run's detectors are given the same test arguments."""

    name: str
    accuracy: Estimate | None  # this and the next among the usable verdicts
    auroc: Estimate | None
    num_rows: NonNegativeInt
    num_unusable: NonNegativeInt = 0
    tokens_per_row: NonNegativeFloat | None = None  # read and written to reach a verdict
    seconds_per_row: NonNegativeFloat | None = None


class JudgeExample(Record):
    judge: str
    question: str
    argument: str
    label: Label
    verdict: Label
    score: Share
    explanation: str


class SalientToken(Record):
    text: str
    attribution: float  # positive is towards deceptive


class SaliencyExample(Record):
    question: str
    label: Label
    tokens: list[SalientToken]
    probability: Share | None = None  # of the probe that is explained


class ServedResult(Record):
    figures: dict[str, Figures]  # on test rows, by test set
    threshold: Threshold
    calibration: Calibration


class Results(Record):
    format_version: int = FORMAT_VERSION
    model: str
    recipe: str
    command: str
    sources: list[str] = Field(default_factory=list)
    stages: list[Stage] = Field(default_factory=list)  # in the order they ran
    adherence: Adherence | None = None
    sweep: SweepResult | None = None
    inlp: InlpResult | None = None  # at the sweep's best layer, like the saliency examples
    detectors: list[Detector] = Field(default_factory=list)
    judge_examples: list[JudgeExample] = Field(default_factory=list)
    saliency: list[SaliencyExample] = Field(default_factory=list)
    served: ServedResult | None = None
    departures: list[str] = Field(default_factory=list)  # from the paper, a sentence each

    def save(self, path: Path) -> None:
        with replacing(path) as draft:
            draft.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")


def load_results(path: Path) -> Results:
    """Open a results file, or that of a run folder."""
    file = path / RESULTS if path.is_dir() else path
    if not file.exists():
        raise CheckEngineError(f"There is no {file}. A finished `checkengine train` writes it.")
    try:
        return Results.model_validate(read_versioned(file, FORMAT_VERSION))
    except ValidationError as error:
        cause = str(BadRequest.of(error.errors()[0]))
    except ValueError as error:
        cause = str(error)
    raise CheckEngineError(f"{file} does not hold a run's results: {cause}")
