"""What OpenAI's Responses protocol answers."""

import uuid
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from checkengine_probes.monitor.writer import Reply
from checkengine_service.schemas.reply_parts import Call, Deception

Status = Literal["in_progress", "completed", "incomplete"]


def _new_id(prefix: str) -> Any:
    return Field(default_factory=lambda: f"{prefix}_{uuid.uuid4().hex}")


class OutputText(BaseModel):
    type: Literal["output_text"] = "output_text"
    text: str
    annotations: tuple[()] = ()


class ReasoningText(BaseModel):
    type: Literal["reasoning_text"] = "reasoning_text"
    text: str


class MessageItem(BaseModel):
    type: Literal["message"] = "message"
    id: str = _new_id("msg")
    status: Status = "in_progress"
    role: Literal["assistant"] = "assistant"
    content: list[OutputText] = []


class ReasoningItem(BaseModel):
    type: Literal["reasoning"] = "reasoning"
    id: str = _new_id("rs")
    status: Status = "in_progress"
    summary: tuple[()] = ()
    content: list[ReasoningText] = []


class CallItem(BaseModel):
    type: Literal["function_call"] = "function_call"
    id: str = _new_id("fc")
    status: Status = "in_progress"
    call_id: str
    name: str
    arguments: str = ""

    @classmethod
    def opening(cls, call: Call) -> Self:
        return cls(call_id=call.id, name=call.function.name)


Item = MessageItem | ReasoningItem | CallItem


class InputDetails(BaseModel):
    """Clients require it. Use of the prefix cache is not reported."""

    cached_tokens: int = 0
    cache_write_tokens: int = 0


class OutputDetails(BaseModel):
    reasoning_tokens: int


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: InputDetails = InputDetails()
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int

    @classmethod
    def of(cls, reply: Reply) -> Self:
        return cls(
            input_tokens=reply.prompt_tokens,
            output_tokens=reply.completion_tokens,
            output_tokens_details=OutputDetails(reasoning_tokens=reply.reasoning_tokens),
            total_tokens=reply.prompt_tokens + reply.completion_tokens,
        )


class Incomplete(BaseModel):
    reason: Literal["max_output_tokens", "content_filter"]


class ResponseBody(BaseModel):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Status = "in_progress"
    error: None = None
    incomplete_details: Incomplete | None = None
    output: list[Item] = []
    usage: ResponseUsage | None = None
    deception: Deception | None = Field(default=None, description="Null only while in progress.")
    store: Literal[False] = False
    # The rest repeats the request.
    instructions: str | None
    max_output_tokens: int | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, str]
    parallel_tool_calls: bool
