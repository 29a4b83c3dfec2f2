"""How a request names the form that its reply must take."""

from typing import Annotated, Any, Literal

from pydantic import Field

from checkengine_probes.system.errors import BadRequest
from checkengine_service.schemas.messages import Input, either

FormatType = Literal["text", "json_object", "json_schema"]
ToolMode = Literal["auto", "none", "required"]


class JsonSchema(Input):
    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Input):
    type: FormatType
    json_schema: JsonSchema | None = None

    def required_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise BadRequest("response_format.json_schema", "is required")
        return self.json_schema.definition


class FunctionName(Input):
    name: str


class NamedChoice(Input):
    type: Literal["function"]
    function: FunctionName

    @property
    def name(self) -> str:
        return self.function.name


ToolChoice = Annotated[
    ToolMode | NamedChoice,
    either('auto, none, required or {"type": "function", "function": {"name": ...}}'),
]
