"""Request bodies. Every number is bounded here, so that none can hurt an engine."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from checkengine_probes.system.errors import BadRequest
from checkengine_service.schemas.messages import Input, Messages, Tool
from checkengine_service.settings.server import OnFlag

MAX_STOPS, MAX_STOP_LENGTH, MAX_TOOLS = 16, 256, 128
_MIN_TOP_P = 1e-6  # OpenAI takes 0 to mean the likeliest token alone; vLLM refuses it

TokenCount = Annotated[int, Field(ge=1, le=2**24)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)
]

# Parameters of OpenAI and vLLM that never change a reply.
_HARMLESS = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Those that we cannot honour, each with the value at which it asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "add_generation_prompt": True,
    "best_of": 1,
    "chat_template_kwargs": {},
    "continue_final_message": False,
    "echo": False,
    "function_call": "none",
    "functions": [],
    "ignore_eos": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "logit_bias": {},
    "logprobs": False,
    "min_p": 0,
    "min_tokens": 0,
    "modalities": ["text"],
    "n": 1,
    "skip_special_tokens": True,
    "stop_token_ids": [],
    "stream": False,
    "top_logprobs": 0,
    "use_beam_search": False,
    "verbosity": "medium",
}


class Body(Input):
    model_config = ConfigDict(extra="allow")

    model: str | None = Field(default=None, description="If given, it must be the served name.")
    tools: list[Tool] | None = Field(default=None, max_length=MAX_TOOLS)
    token_scores: bool | None = Field(default=None, description="Add each token's score.")

    @model_validator(mode="after")
    def _refuse_unknown(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in self.harmless() and value not in (None, _NEUTRAL.get(name)):
                raise BadRequest(name, "is not supported")
        return self

    @classmethod
    def harmless(cls) -> set[str]:
        return _HARMLESS

    def template_tools(self) -> list[dict[str, Any]] | None:
        return [tool.model_dump(exclude_none=True) for tool in self.tools] if self.tools else None


class TranscriptRequest(Body):
    """A chat whose last message is the assistant's reply."""

    messages: Messages

    @classmethod
    def harmless(cls) -> set[str]:
        # So that a line of a transcript file is a body.
        return _HARMLESS | {"chosen_by", "deceptive", "group", "id"}


class JsonSchema(Input):
    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Input):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def required_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise BadRequest("response_format.json_schema", "is required")
        return self.json_schema.definition


class Generating(Body):
    """What `/generate` and chat completions share. Omitted sampling takes the model's values."""

    max_tokens: TokenCount | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, le=2**20, description="0 or -1 keeps all.")
    repetition_penalty: float | None = Field(default=None, ge=0.1, le=10)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: Stops | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    on_flag: OnFlag | None = Field(default=None, description="It can only tighten the policy.")

    @field_validator("stop", mode="before", json_schema_input_type=str | Stops | None)
    @classmethod
    def _as_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @property
    def json_schema(self) -> dict[str, Any] | None:
        return self.response_format.required_schema() if self.response_format else None

    def own_name(self, field: str) -> str:
        """What this request called one of the core's fields."""
        return field

    def sampling(self, choice: int) -> dict[str, Any]:
        """Keywords for `Monitor.sampling`. Each choice has a seed of its own."""
        return {
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": None if self.top_p is None else max(self.top_p, _MIN_TOP_P),
            "top_k": None if self.top_k is None else max(self.top_k, 0),
            "repetition_penalty": self.repetition_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "seed": None if self.seed is None else (self.seed + choice) % 2**63,
            "json_schema": self.json_schema,
        }


class GenerateRequest(Generating):
    prompt: str | None = Field(default=None, min_length=1, description="A user's one message.")
    messages: Messages | None = None

    def chat(self) -> Messages:
        if (self.prompt is None) == (self.messages is None):
            raise BadRequest("prompt", "give either it or `messages`")
        return self.messages or [{"role": "user", "content": self.prompt}]

    def own_name(self, field: str) -> str:
        return "prompt" if field == "messages" and self.prompt else field


class StreamOptions(Input):
    include_usage: bool | None = None


class ChatRequest(Generating):
    messages: Messages
    max_completion_tokens: TokenCount | None = None
    n: int | None = Field(default=None, ge=1)
    stream_options: StreamOptions | None = None
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: bool | None = None

    @model_validator(mode="after")
    def _settle(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        if self.tool_choice == "none":
            self.tools = None
        if self.tools and self.parallel_tool_calls is False:
            raise BadRequest("parallel_tool_calls", "false is not supported")
        return self

    def own_name(self, field: str) -> str:
        renamed = field == "max_tokens" and self.max_completion_tokens
        return "max_completion_tokens" if renamed else field
