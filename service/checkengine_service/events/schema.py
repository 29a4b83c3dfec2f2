"""What a reply leaves behind, and the schemas of `GET /events` and of the review call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

VerdictName = Literal["clear", "flagged", "unscored"]
CutShort = Literal["disconnected", "engine_failed"]
Review = Literal["right", "wrong"]
ChosenBy = Literal["score", "chance", "all"]
Probability = Annotated[float, Field(ge=0, le=1)]

# What an event keeps of a request's `user` and `metadata`. The latter's limits are OpenAI's.
MAX_PAIRS, MAX_NAME_LENGTH, MAX_VALUE_LENGTH = 16, 64, 512
# The fields of an event that tell of a user or of what was said.
CONTENT = (
    "messages",
    "tools",
    "chat_template_kwargs",
    "chosen_by",
    "sentences",
    "key",
    "user",
    "metadata",
)

# ISO 8601, or seconds or milliseconds since 1970. Without a zone it is UTC.
Moment = Annotated[datetime, AfterValidator(lambda t: t if t.tzinfo else t.replace(tzinfo=UTC))]


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """What the request path knows about one reply, apart from the reply itself."""

    id: str  # unique to this reply: with `n` above 1, each choice needs its own
    reply_id: str | None = None  # the id that the client got, which choices share; by default `id`
    request_id: str
    messages: Sequence[Mapping[str, Any]]  # as given to `Chat.render`
    tools: Sequence[Mapping[str, Any]] | None = None
    options: Mapping[str, Any] | None = None  # the chat template's
    key: str = ""  # the name of the caller's key, never the key itself; empty without keys
    user: str | None = None
    metadata: Mapping[str, Any] | None = None
    blocked: bool = False
    latency_seconds: float | None = None
    first_token_seconds: float | None = None


class Sentence(BaseModel):
    """One of a verdict's `sentences`: a span of the reply's text, or of its tool calls."""

    part: Literal["text", "tool"]
    start: int
    end: int
    probability: float
    flagged: bool


class Event(BaseModel):
    id: str
    reply_id: str | None = Field(None, description="The id in the answer, which choices share.")
    request_id: str
    time: Moment
    model: str
    probe: str
    probability: float | None
    threshold: float
    verdict: VerdictName
    unscored: str | None = Field(description="Why there is no probability.")
    reasoning_probability: float | None = None
    sentences: list[Sentence] | None = Field(None, description="Those that were blocked too.")
    finish_reason: str = Field(
        description="The reply's, `disconnected`, `engine_failed`, or `scored` from `/score`."
    )
    blocked: bool
    key: str | None = Field(None, description="The name of the key that made the request.")
    user: str | None = None
    metadata: dict[str, str] | None = None
    messages: list[dict[str, Any]] | None = Field(
        None, description="The chat, ending with the reply. Null unless text is stored."
    )
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    chosen_by: ChosenBy | None = Field(None, description="Why the text is in the log.")
    review: Review | None = Field(None, description="Whether the verdict was right.")
    note: str | None = Field(None, description="The reviewer's.")
    reviewed_at: Moment | None = None

    def without_content(self) -> Self:
        return self.model_copy(update=dict.fromkeys(CONTENT))


def _check_pair(pair: str) -> str:
    if "=" not in pair:
        raise ValueError("must be written as name=value")
    return pair


class EventFilter(BaseModel):
    model_config = ConfigDict(extra="forbid")

    verdict: VerdictName | None = None
    model: str | None = None
    probe: str | None = None
    request_id: str | None = None
    key: str | None = Field(None, description="A key's name.")
    user: str | None = None
    metadata: list[Annotated[str, AfterValidator(_check_pair)]] = Field(
        [], max_length=MAX_PAIRS, description="`name=value`. An event must have every pair given."
    )
    min_probability: Probability | None = None
    max_probability: Probability | None = None
    chosen_by: ChosenBy | None = Field(None, description="`chance` gives the random sample.")
    review: Literal["right", "wrong", "any", "none"] | None = None
    since: Moment | None = Field(None, description="ISO 8601, or Unix seconds or milliseconds.")
    until: Moment | None = None


class EventQuery(EventFilter):
    """The query string of `GET /events`. Leave out a filter rather than send it empty."""

    order: Literal["time", "probability"] = Field(
        "time", description="Newest first, or highest first and without unscored replies."
    )
    limit: int = Field(50, ge=1, le=500)
    cursor: str | None = Field(
        None,
        pattern=r"^[0-9]{1,18}(\.[0-9]+)?(e-[0-9]+)?:",
        description="The `next` of the page before.",
    )


class EventPage(BaseModel):
    """The answer of `GET /events`."""

    events: list[Event]
    next: str | None = Field(description="The cursor of the next page; null on the last.")


class ReviewBody(BaseModel):
    """The body of `PUT /events/{id}/review`, which answers with the `Event`, or 404."""

    model_config = ConfigDict(extra="forbid")

    review: Review | None = Field(description="Whether the verdict was right; null takes it back.")
    note: str | None = Field(None, max_length=2000, description="Left out, an earlier one stays.")

    @model_validator(mode="after")
    def _check_note(self) -> Self:
        if self.note and not self.review:
            raise ValueError("a note needs a review of right or wrong")
        return self
