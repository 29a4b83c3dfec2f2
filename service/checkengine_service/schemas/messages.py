"""Messages and tools in OpenAI's shape."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator

from checkengine_probes.chat.messages import normalise_messages


class Input(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


def either(expected: str) -> WrapValidator:
    """One error for a union, where pydantic gives one for each member under a path of its own."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {expected}") from None

    return WrapValidator(validate)


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class FunctionCall(BaseModel):
    name: str
    arguments: str = Field(description="A JSON object, as text.")


class EarlierCall(BaseModel):
    id: str | None = None
    function: FunctionCall


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    reasoning: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None


# The classes above describe messages in OpenAPI. The check is the one that transcript files get.
Messages = Annotated[
    list[dict[str, Any]], BeforeValidator(normalise_messages, json_schema_input_type=list[Message])
]


class Function(Input):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(
        default=None, exclude=True, description="Hold calls to `parameters`."
    )


class Tool(Input):
    type: Literal["function"]
    function: Function
