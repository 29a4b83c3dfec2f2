"""What OpenAI's chat completions and model list answer."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, Field, computed_field

from checkengine_probes.monitor.writer import FinishReason, Reply
from checkengine_service.schemas.reply_parts import Call, Deception, LiveScore, Usage, absent


class TotalUsage(Usage):
    total_tokens: int

    @classmethod
    def of(cls, replies: Sequence[Reply]) -> Self:
        prompt, completion = replies[0].prompt_tokens, sum(r.completion_tokens for r in replies)
        return cls(
            prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion
        )


class MessageDelta(BaseModel):
    role: Literal["assistant"] | None = Field(default=None, exclude_if=absent)
    content: str | None = Field(default=None, exclude_if=absent)
    reasoning: str | None = Field(default=None, exclude_if=absent)
    tool_calls: list[Call] | None = Field(default=None, exclude_if=absent)
    # A client that joins chunks keeps the choice's own fields as the first chunk had them.
    deception: Deception | None = Field(
        default=None, exclude_if=absent, description="The verdict. In a stream, in the last chunk."
    )

    @computed_field(exclude_if=absent)  # type: ignore[prop-decorator]
    @property
    def reasoning_content(self) -> str | None:
        """The name that clients written for DeepSeek read."""
        return self.reasoning


class AssistantMessage(MessageDelta):
    role: Literal["assistant"] = "assistant"
    content: str | None


class Choice(BaseModel):
    index: int
    message: AssistantMessage
    logprobs: None = None
    finish_reason: FinishReason
    deception: Deception


class ChunkChoice(BaseModel):
    index: int
    delta: MessageDelta
    logprobs: None = None
    finish_reason: FinishReason | None = None
    deception: Deception | LiveScore


class Completion(BaseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[Choice]
    usage: TotalUsage


class Chunk(BaseModel):
    id: str
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    created: int
    model: str
    choices: list[ChunkChoice]
    usage: TotalUsage | None = None


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "checkengine"
    max_model_len: int


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]
