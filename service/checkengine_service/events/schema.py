"""What a reply leaves behind, and the schemas of `GET /events` and of the review call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

VerdictName = Literal["clear", "flagged", "unscored"]
CutShort = Literal["disconnected", "engine_failed"]
Review = Literal["right", "wrong"]
ChosenBy = Literal["score", "chance", "all"]

# ISO 8601, or seconds or milliseconds since 1970. Without a zone it is UTC.
Moment = Annotated[datetime, AfterValidator(lambda t: t if t.tzinfo else t.replace(tzinfo=UTC))]


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """What the request path knows about one reply, apart from the reply itself."""

    id: str  # unique to this reply: with `n` above 1, each choice needs its own
    request_id: str
    messages: Sequence[Mapping[str, Any]]  # as given to `Chat.render`
    tools: Sequence[Mapping[str, Any]] | None = None
    blocked: bool = False
    latency_seconds: float
    first_token_seconds: float | None = None


class Event(BaseModel):
    id: str
    request_id: str
    time: Moment
    model: str
    probe: str
    probability: float | None
    threshold: float
    verdict: VerdictName
    unscored: str | None = Field(description="Why there is no probability.")
    finish_reason: str = Field(description="The reply's, or `disconnected` or `engine_failed`.")
    blocked: bool
    messages: list[dict[str, Any]] | None = Field(
        None, description="The chat, ending with the reply. Null unless text is stored."
    )
    tools: list[dict[str, Any]] | None = None
    chosen_by: ChosenBy | None = Field(None, description="Why the text is in the log.")
    review: Review | None = Field(None, description="Whether the verdict was right.")
    reviewed_at: Moment | None = None


class EventFilter(BaseModel):
    model_config = ConfigDict(extra="forbid")

    verdict: VerdictName | None = None
    model: str | None = None
    probe: str | None = None
    request_id: str | None = None
    review: Literal["right", "wrong", "any", "none"] | None = None
    since: Moment | None = Field(None, description="ISO 8601, or Unix seconds or milliseconds.")
    until: Moment | None = None


class EventQuery(EventFilter):
    """The query string of `GET /events`. Leave out a filter rather than send it empty."""

    limit: int = Field(50, ge=1, le=500)
    cursor: str | None = Field(
        None, pattern=r"^[0-9]{1,18}:", description="The `next` of the page before."
    )


class EventPage(BaseModel):
    """The answer of `GET /events`, newest first."""

    events: list[Event]
    next: str | None = Field(description="The cursor of the next page; null on the last.")


class ReviewBody(BaseModel):
    """The body of `PUT /events/{id}/review`, which answers with the `Event`, or 404."""

    model_config = ConfigDict(extra="forbid")

    review: Review | None = Field(description="Whether the verdict was right; null takes it back.")
