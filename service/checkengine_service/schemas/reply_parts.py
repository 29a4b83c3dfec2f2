"""The parts of a reply that every protocol sends: the verdict, live scores, calls and usage."""

import json
import operator
import uuid
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, Field

from checkengine_probes.chat.formats.calls import ToolCall
from checkengine_probes.monitor.writer import Delta, Reply
from checkengine_probes.probe.verdict import SentenceScore, TokenScore, Unscored, Verdict
from checkengine_service.schemas.messages import FunctionCall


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
