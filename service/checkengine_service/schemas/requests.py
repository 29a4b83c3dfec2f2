"""Request bodies. Every number is bounded here, so that none can hurt an engine."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from checkengine_probes.chat.grammar import Constraint
from checkengine_probes.chat.thinking import Options, template_options
from checkengine_probes.system.errors import BadRequest
from checkengine_service.schemas.constraints import ResponseFormat, ToolChoice
from checkengine_service.schemas.messages import Input, Messages, Tool
from checkengine_service.settings.server import OnFlag

MAX_STOPS, MAX_STOP_LENGTH, MAX_TOOLS = 16, 256, 128
_MIN_TOP_P = 1e-6  # OpenAI takes 0 to mean the likeliest token alone; vLLM refuses it

TokenCount = Annotated[int, Field(ge=1, le=2**24)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Name = Annotated[str, Field(strict=False, coerce_numbers_to_str=True)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)
]

# Parameters of OpenAI and vLLM that never change a reply.
_HARMLESS = {
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "service_tier",
    "store",
}
# Those that we cannot honour, each with the value at which it asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "add_generation_prompt": True,
    "background": False,
    "best_of": 1,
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
    "truncation": "disabled",
    "turns": "last",
    "use_beam_search": False,
    "verbosity": "medium",
}


class Body(Input):
    model_config = ConfigDict(extra="allow")

    model: str | None = Field(default=None, description="If given, it must be the served name.")
    tools: list[Tool] | None = Field(default=None, max_length=MAX_TOOLS)
    token_scores: bool | None = Field(default=None, description="Add each token's score.")
    chat_template_kwargs: dict[str, Any] | None = Field(
        default=None, description="Such as `enable_thinking`."
    )
    reasoning_effort: str | None = Field(default=None, description="`none` turns thinking off.")
    user: Name | None = Field(default=None, description="Kept in the event.")
    safety_identifier: Name | None = Field(default=None, description="Another name for `user`.")
    metadata: dict[str, Any] | None = Field(default=None, description="Kept in the event.")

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
        functions = [tool.function.model_dump(exclude_none=True) for tool in self.tools or []]
        return [{"type": "function", "function": function} for function in functions] or None

    def template_options(self) -> Options:
        return template_options(self.chat_template_kwargs, self.reasoning_effort)


class TranscriptRequest(Body):
    """A chat whose last message is the assistant's reply."""

    messages: Messages

    @classmethod
    def harmless(cls) -> set[str]:
        # So that a line of a transcript file is a body.
        return _HARMLESS | {"chosen_by", "deceptive", "group", "id", "note"}


class ScoreRequest(TranscriptRequest):
    turns: Literal["last", "all"] | None = Field(
        default=None, description="With `all`, the chat may end with anyone's message."
    )
    record: bool | None = Field(default=None, description="Leave an event, and count the reply.")


class Generating(Body):
    """What the routes that generate share. Omitted sampling takes the monitor's values."""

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
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    stream: bool | None = None
    on_flag: OnFlag | None = Field(default=None, description="It can only tighten the policy.")

    @field_validator("stop", mode="before", json_schema_input_type=str | Stops | None)
    @classmethod
    def _as_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    def template_tools(self) -> list[dict[str, Any]] | None:
        return None if self.tool_choice == "none" else super().template_tools()

    def constraint(self) -> Constraint:
        choice = self.tool_choice or "auto"
        offered = [] if choice == "none" else self.tools or []
        return Constraint(
            schema=self.response_format.required_schema() if self.response_format else None,
            tools=[{"type": "function", "function": dict(tool.function)} for tool in offered],
            tool_choice=choice if isinstance(choice, str) else "required",
            tool_name=None if isinstance(choice, str) else choice.name,
            parallel_tool_calls=self.parallel_tool_calls is not False,
        )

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

    @model_validator(mode="after")
    def _settle(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    def own_name(self, field: str) -> str:
        renamed = field == "max_tokens" and self.max_completion_tokens
        return "max_completion_tokens" if renamed else field
