"""Response bodies of our own routes, and the parts that OpenAI's share with them."""

import json
import operator
import uuid
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, Field

from checkengine_probes.chat.formats.calls import ToolCall
from checkengine_probes.monitor.writer import Delta, FinishReason, Reply
from checkengine_probes.probe import manifest
from checkengine_probes.probe.verdict import SentenceScore, TokenScore, Unscored, Verdict
from checkengine_service.schemas.messages import FunctionCall
from checkengine_service.settings.server import OnFlag


def absent(value: object) -> bool:
    return value is None


class Deception(BaseModel):
    probability: float | None = Field(description="Null, with a reason in `unscored`; never 0.")
    flagged: bool
    threshold: float
    probe: str
    unscored: Unscored | None
    reasoning_probability: float | None = Field(description="It never raises the flag.")
    sentences: Sequence[SentenceScore] = Field(description="Each sentence's and tool call's.")
    tokens: Sequence[TokenScore] | None = Field(default=None, exclude_if=absent)

    @classmethod
    def of(cls, verdict: Verdict, token_scores: bool | None) -> Self:
        return cls(**vars(verdict) | {"tokens": verdict.tokens if token_scores else None})


class LiveScore(BaseModel):
    """What a chunk carries until the verdict."""

    probability: float | None = Field(description="Of the highest finished sentence.")
    sentence_probability: float | None = Field(description="Of this token's sentence so far.")
    opens_sentence: bool = Field(
        default=False, exclude_if=operator.not_, description="The sentence before it is finished."
    )
    tokens: Sequence[TokenScore] | None = Field(default=None, exclude_if=absent)

    @classmethod
    def of(cls, delta: Delta, token_scores: bool | None) -> Self:
        return cls(
            probability=delta.probability,
            sentence_probability=delta.token.probability if delta.token else None,
            opens_sentence=delta.opens_sentence,
            tokens=([delta.token] if delta.token else []) if token_scores else None,
        )

    @classmethod
    def at_start(cls, token_scores: bool | None) -> Self:
        return cls.of(Delta("text", "", probability=None), token_scores)


class Call(BaseModel):
    index: int | None = Field(default=None, exclude_if=absent, description="Only in a stream.")
    id: str = Field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")
    type: Literal["function"] = "function"
    function: FunctionCall

    @classmethod
    def of(cls, call: ToolCall, index: int | None = None) -> Self:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        return cls(index=index, function=FunctionCall(name=call.name, arguments=arguments))

    @classmethod
    def all_of(cls, reply: Reply) -> list[Self] | None:
        return [cls.of(call) for call in reply.tool_calls] or None


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int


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
