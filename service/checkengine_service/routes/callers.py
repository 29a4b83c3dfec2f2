"""What a caller may ask about itself: its key, and the verdicts of its own replies."""

from typing import Self

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from checkengine_service.events.schema import Event, Sentence
from checkengine_service.http.access import Caller
from checkengine_service.http.errors import ApiError
from checkengine_service.routes.context import TheCaller, TheService

router = APIRouter()


class KeptVerdict(BaseModel):
    """The fields of `deception`, and how the reply ended."""

    index: int = Field(description="Of the choice, or of the message in a scored chat.")
    probability: float | None
    flagged: bool
    threshold: float
    probe: str
    unscored: str | None
    reasoning_probability: float | None
    sentences: list[Sentence] | None = Field(description="Null if blocked or cut short.")
    finish_reason: str
    blocked: bool

    @classmethod
    def of(cls, event: Event, reply_id: str) -> Self:
        own = {
            "index": 0 if event.id == reply_id else int(event.id.rpartition("-")[2]),
            "flagged": event.verdict == "flagged",
            "sentences": None if event.blocked else event.sentences,  # they measure withheld text
        }
        return cls.model_validate(dict(event) | own)


class Verdicts(BaseModel):
    id: str
    verdicts: list[KeptVerdict]


@router.get("/key")
async def key(caller: TheCaller) -> Caller:
    """The name and kind of the key that was sent. It answers while the model loads."""
    return caller


@router.get("/verdicts/{reply_id}")
async def verdicts(
    reply_id: str, caller: TheCaller, service: TheService, response: Response
) -> Verdicts:
    """The verdicts of a finished reply, without its text, for the key that made it."""
    events = await service.operations.log.verdicts(reply_id, caller.name)
    if not events:
        message = "This key has made no finished reply with this id, or its event has expired."
        raise ApiError(404, message, code="verdict_not_found")
    response.headers["Cache-Control"] = "no-store"
    return Verdicts(id=reply_id, verdicts=[KeptVerdict.of(event, reply_id) for event in events])
