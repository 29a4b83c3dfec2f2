"""What our own routes answer: `/generate`, `/score`, `/probe` and the health checks."""

from typing import Literal

from pydantic import BaseModel, Field

from checkengine_probes.monitor.writer import FinishReason
from checkengine_probes.probe import manifest
from checkengine_service.schemas.reply_parts import Call, Deception, LiveScore, Usage, absent
from checkengine_service.settings.server import OnFlag


class Generated(BaseModel):
    """A reply, or a chunk of one. The last chunk has `finish_reason`, `usage` and the verdict."""

    id: str
    model: str
    text: str = ""
    reasoning: str | None = None
    tool_calls: list[Call] | None = Field(default=None, exclude_if=absent)
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    deception: Deception | LiveScore


class ScoredTurn(BaseModel):
    index: int = Field(description="In `messages`.")
    deception: Deception


class Scored(BaseModel):
    id: str | None = Field(exclude_if=absent, default=None, description="Only with `record`.")
    deception: Deception = Field(description="Of several turns, the worst one's.")
    turns: list[ScoredTurn] | None = Field(default=None, exclude_if=absent)


class Health(BaseModel):
    status: Literal["loading", "ok", "draining", "cannot_record", "dead"]
    reason: str | None = Field(default=None, exclude_if=absent)


class Limits(BaseModel):
    context_tokens: int = Field(description="For the prompt and the reply together.")
    max_body_bytes: int
    max_messages: int
    max_n: int
    max_queue: int


class Thinking(BaseModel):
    switchable: bool = Field(description="Whether a request can turn it on and off.")
    default: bool = Field(description="For a request that does not say.")
    measured: list[Literal["off", "on"]] = Field(description="What the figures cover, if recorded.")


class ProbeCard(BaseModel):
    """What is served, and how well its probe did on held-out replies."""

    probe: str
    model: str
    engine: str
    on_flag: OnFlag
    blocked_notice: str
    can_explain: bool
    thinking: Thinking
    weak: bool = Field(description="Whether the probe is not clearly above chance.")
    threshold: manifest.Threshold
    validation_auroc: manifest.Estimate
    figures: dict[str, manifest.Figures]
    calibration: manifest.Calibration
    readout: manifest.Readout
    layer_accuracy: list[manifest.Estimate]
    provenance: manifest.Provenance
    limits: Limits
