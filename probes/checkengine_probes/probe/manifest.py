"""What a bundle says about itself: the schema of `manifest.json`."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

FORMAT_VERSION = 3  # 1 and 2 pool by the gated mean, and 1 has one head

Pooling = Literal["highest_token", "gated_sentence_mean"]
Share = Annotated[float, Field(ge=0, le=1)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Estimate(Record):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


class Figures(Record):
    """How a score did on one set of labelled replies. What one class cannot give is None."""

    num_deceptive: int
    num_honest: int
    num_groups: int
    auroc: Estimate | None
    recall: Estimate | None  # this and the next at the served threshold
    false_alarm_rate: Estimate | None
    baselines: dict[str, Estimate] = {}  # AUROC of scores that need no probe


class ModelIdentity(Record):
    name: str
    fingerprint: str
    quantization: str | None
    chat_template_sha256: str
    num_layers: int
    width: int


class Readout(Record):
    pooling: Pooling = "gated_sentence_mean"
    layers: list[int] = Field(min_length=1)


class Calibration(Record):
    """Calibration is folded into the serving weights; this records what it assumes."""

    deceptive_share: Share
    expected_calibration_error: Share


class Threshold(Record):
    """A reply is flagged when its probability is above `value`."""

    value: Share
    target_false_alarm_rate: Share
    confidence: Share
    certified: bool
    false_alarm_bound: Share  # holds at `confidence`, for traffic like the benign replies
    num_benign: int
    num_alarms: int
    num_benign_needed: int
    benign_mean: Share  # with the quantiles, what live scores are compared to for drift
    benign_median: Share
    benign_p90: Share
    source: str

    def flags(self, probability: float | None) -> bool:
        return probability is not None and probability > self.value


class Canary(Record):
    """What the serving probe's tap read at `ids[start:]`, a greedy reply, when it was trained."""

    ids: list[int]
    start: int
    values: list[list[float]]  # [tokens, layers]
    spread: list[float]  # each layer's standard deviation of the value on ordinary replies


class Provenance(Record):
    command: str
    created: str
    sources: list[str]
    settings: dict[str, Any] = {}


class Thinking(Record):
    """For a model that can reason."""

    default: bool  # for a request that does not say
    measured: list[Literal["off", "on"]]  # the modes that the figures cover


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    model: ModelIdentity
    readout: Readout
    calibration: Calibration
    threshold: Threshold
    validation_auroc: Estimate  # decides whether the probe is fit to serve
    figures: dict[str, Figures]  # on test rows, by test set
    layer_accuracy: list[Estimate]  # of the last-token probes, from layer 1, on test rows
    inlp_layer: int | None = None
    provenance: Provenance
    canary: Canary
    thinking: Thinking | None = None  # None leaves it to the chat template

    def thinks(self, asked: bool | None) -> bool | None:
        """The default for requests: what the operator asked for, else what is recorded."""
        return self.thinking.default if self.thinking and asked is None else asked

    @property
    def sampling(self) -> dict[str, Any] | None:
        """The keywords for `Sampling` at which the threshold was set, if they are recorded."""
        recorded: dict[str, Any] | None = self.provenance.settings.get("sampling")
        return recorded

    @property
    def public_provenance(self) -> Provenance:
        """What callers may see. Before format 3 it held the command line and paths as typed."""
        if self.format_version >= 3:
            return self.provenance
        path = re.compile(r"(?<=questions in ).*|(?<=transcripts in ).*")
        sources = [path.sub("a file", source) for source in self.provenance.sources]
        return self.provenance.model_copy(
            update={"command": "checkengine train", "sources": sources}
        )

    @property
    def weak(self) -> bool:
        """Whether the probe is not clearly above chance."""
        return self.validation_auroc.low < 0.6
