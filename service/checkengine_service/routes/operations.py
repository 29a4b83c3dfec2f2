"""What operators read: the metrics, which need no key, and the event log."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from checkengine_service.events.schema import Event, EventPage, EventQuery, ReviewBody
from checkengine_service.routes.context import TheService, operator_only

router = APIRouter(tags=["operations"])
_GUARDED = [Depends(operator_only)]


@router.get("/metrics", response_class=Response)
async def metrics(service: TheService) -> Response:
    """Prometheus metrics."""
    body = await service.operations.scrape(service.load())
    return Response(body, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/events", dependencies=_GUARDED)
async def events(
    query: Annotated[EventQuery, Query()], service: TheService, response: Response
) -> EventPage:
    """Events, by default newest first. With Redis, those of every replica."""
    response.headers["Cache-Control"] = "no-store"
    return await service.operations.log.page(query)


@router.put("/events/{event_id}/review", dependencies=_GUARDED)
async def review(event_id: str, body: ReviewBody, service: TheService) -> Event:
    """Say whether a verdict was right. A reviewed event never expires."""
    if event := await service.operations.log.review(event_id, body):
        return event
    raise HTTPException(404, "No event with a verdict has this id.")
