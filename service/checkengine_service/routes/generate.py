"""Our own route for a reply with its verdict."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Response

from checkengine_probes.monitor.writer import Delta, Reply
from checkengine_service.routes.context import LIMITED, StartReplies
from checkengine_service.routes.streaming import MAY_STREAM, event_stream
from checkengine_service.schemas.native import Generated
from checkengine_service.schemas.reply_parts import Call, Deception, LiveScore, Usage
from checkengine_service.schemas.requests import GenerateRequest
from checkengine_service.watching import verdict_headers

router = APIRouter()


@router.post("/generate", response_model=Generated, responses=MAY_STREAM, dependencies=LIMITED)
async def generate(
    body: GenerateRequest, start: StartReplies, response: Response
) -> Generated | Response:
    """Generate a reply, with the probability that it is deceptive."""
    replies = await start(body, body.chat(), prefix="gen-")

    def verdict(reply: Reply) -> Generated:
        return Generated(
            id=replies.id,
            model=replies.model,
            finish_reason=reply.finish_reason,
            usage=Usage.model_validate(reply, from_attributes=True),
            deception=Deception.of(reply.deception, body.token_scores),
        )

    def live(delta: Delta) -> Generated:
        return Generated(
            id=replies.id,
            model=replies.model,
            text=delta.text if delta.part == "text" else "",
            reasoning=delta.text if delta.part == "reasoning" else None,
            tool_calls=[Call.of(delta.tool_call)] if delta.tool_call else None,
            deception=LiveScore.of(delta, body.token_scores),
        )

    async def chunks() -> AsyncIterator[Generated]:
        async for _, event in replies.events():
            yield verdict(event) if isinstance(event, Reply) else live(event)

    if body.stream:
        return event_stream(chunks())
    [reply] = await replies.collect()
    response.headers.update(verdict_headers([reply.deception]))
    content = {"text": reply.text, "reasoning": reply.reasoning, "tool_calls": Call.all_of(reply)}
    return verdict(reply).model_copy(update=content)
