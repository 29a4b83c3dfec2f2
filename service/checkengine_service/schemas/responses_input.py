"""A request of OpenAI's Responses protocol, and its translation into a chat."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from checkengine_probes.chat.messages import normalise_messages
from checkengine_probes.system.errors import BadRequest
from checkengine_service.schemas.constraints import (
    FormatType,
    FunctionName,
    JsonSchema,
    ResponseFormat,
    ToolMode,
)
from checkengine_service.schemas.messages import Function, Input, Messages, either
from checkengine_service.schemas.requests import MAX_TOOLS, Generating, TokenCount

_NOT_STORED = "is not supported, since nothing is stored: send the whole conversation in `input`"
_OWN_NAMES = {
    "max_tokens": "max_output_tokens",
    "messages": "input",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}


class _OfFunction(Input):
    """As the last base it is checked first, so that another kind of tool is refused by its type."""

    type: Literal["function"] = Field(exclude=True)


class FlatTool(Function, _OfFunction):
    @property
    def function(self) -> Function:
        return self


class FlatChoice(FunctionName, _OfFunction):
    pass


FlatToolChoice = Annotated[
    ToolMode | FlatChoice, either('auto, none, required or {"type": "function", "name": ...}')
]


class TextFormat(JsonSchema):
    type: FormatType


class TextSettings(Input):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningSettings(Input):
    effort: str | None = None


class ResponseRequest(Generating):
    input: Annotated[str | list[Any], either("text or a list of items")] = Field(
        description="A user's message, or messages, reasoning, function calls and their outputs."
    )
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: list[FlatTool] | None = Field(default=None, max_length=MAX_TOOLS)  # type: ignore[assignment]
    tool_choice: FlatToolChoice | None = None  # type: ignore[assignment]
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    # Reasoning always comes in the clear, and can be sent back as it is.
    include: list[Literal["reasoning.encrypted_content"]] | None = Field(None, max_length=8)

    @model_validator(mode="before")
    @classmethod
    def _refuse_stored_state(cls, given: object) -> object:
        for name in ("previous_response_id", "conversation", "prompt"):
            if isinstance(given, dict) and given.get(name) is not None:
                raise BadRequest(name, _NOT_STORED)
        return given

    @model_validator(mode="after")
    def _translate(self) -> Self:
        self.max_tokens = self.max_output_tokens or self.max_tokens
        if self.reasoning:
            self.reasoning_effort = self.reasoning.effort or self.reasoning_effort
        if self.text and (form := self.text.format):
            self.response_format = ResponseFormat(type=form.type, json_schema=form)
        return self

    @classmethod
    def harmless(cls) -> set[str]:
        return super().harmless() | {"stream_options"}

    def own_name(self, field: str) -> str:
        return _OWN_NAMES.get(re.split(r"[.\[]", field)[0]) or field.replace(".function", "")

    def chat(self) -> Messages:
        if not self.input:
            raise BadRequest("input", "is empty")
        is_text = isinstance(self.input, str)
        turns: list[list[dict[str, Any]]] = []
        for index, item in enumerate(
            [{"role": "user", "content": self.input}] if is_text else self.input
        ):
            message = _checked(item, f"input[{index}]")
            if turns and turns[-1][0]["role"] == message["role"] == "assistant":
                turns[-1].append(message)
            else:
                turns.append([message])
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [*system, *map(_joined, turns)]


def _checked(item: object, where: str) -> dict[str, Any]:
    given = _as_message(item, where)
    try:
        [message] = normalise_messages([given])
    except BadRequest as error:
        inner = error.field.removeprefix("messages[0]").replace(".tool_calls[0].function", "")
        if given.get("role") == "tool":
            inner = inner.replace(".content", ".output").replace(".tool_call_id", ".call_id")
        raise BadRequest(where + inner, error.problem) from None
    return message


def _as_message(item: object, where: str) -> Mapping[str, Any]:
    if not isinstance(item, dict):
        raise BadRequest(where, "must be an object")
    match item.get("type") or "message":
        case "message":
            return item
        case "reasoning":
            return {"role": "assistant", "content": "", "reasoning": _thoughts(item, where)}
        case "function_call":
            return {
                "role": "assistant",
                "tool_calls": [{"id": item.get("call_id"), "function": item}],
            }
        case "function_call_output":
            return {
                "role": "tool",
                "tool_call_id": item.get("call_id"),
                "content": item.get("output"),
            }
        case "item_reference":
            raise BadRequest(f"{where}.type", f"item_reference {_NOT_STORED}")
    kinds = "message, reasoning, function_call or function_call_output"
    raise BadRequest(f"{where}.type", f"must be {kinds}")


def _thoughts(item: Mapping[str, Any], where: str) -> str:
    parts = item.get("content") or item.get("summary") or []
    try:
        return "\n".join(part["text"] for part in parts)
    except KeyError, TypeError:
        raise BadRequest(where, "must hold its reasoning as a list of text parts") from None


def _joined(items: list[dict[str, Any]]) -> dict[str, Any]:
    """One turn from its items: an assistant's reasoning, text and calls each come as their own."""
    turn = items[0] | {"content": "\n".join(item["content"] for item in items if item["content"])}
    if thoughts := [item["reasoning"] for item in items if "reasoning" in item]:
        turn["reasoning"] = "\n".join(thoughts)
    if calls := [call for item in items for call in item.get("tool_calls", [])]:
        turn["tool_calls"] = calls
    return turn
