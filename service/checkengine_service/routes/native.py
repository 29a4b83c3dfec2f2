"""Our own routes: generate, score, explain, and what the probe is worth."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Depends, Response

from checkengine_probes.monitor.writer import Delta, Reply
from checkengine_probes.probe import saliency
from checkengine_service.replies import Replies, check_chat
from checkengine_service.routes.context import RequestId, TheService, UntilAnswered, rate_limited
from checkengine_service.routes.streaming import MAY_STREAM, event_stream
from checkengine_service.schemas.requests import GenerateRequest, TranscriptRequest
from checkengine_service.schemas.responses import (
    Call,
    Deception,
    Generated,
    Limits,
    LiveScore,
    ProbeCard,
    Scored,
    Usage,
)

router = APIRouter()
_LIMITED = [Depends(rate_limited)]


@router.post("/generate", response_model=Generated, responses=MAY_STREAM, dependencies=_LIMITED)
async def generate(
    body: GenerateRequest, service: TheService, request_id: RequestId, stack: UntilAnswered
) -> Generated | Response:
    """Generate a reply, with the probability that it is deceptive."""
    replies = Replies(service, body, body.chat(), request_id, prefix="gen")
    await stack.enter_async_context(replies.running())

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
    content = {"text": reply.text, "reasoning": reply.reasoning, "tool_calls": Call.all_of(reply)}
    return verdict(reply).model_copy(update=content)


@router.post("/score", dependencies=_LIMITED)
async def score(body: TranscriptRequest, service: TheService) -> Scored:
    """The verdict that the last message would have had if this model had generated it."""
    check_chat(service, body, body.messages)
    with service.queue.admit(""):
        verdict = await service.monitor.score(body.messages, body.template_tools())
    return Scored(deception=Deception.of(verdict, body.token_scores))


@router.post("/explain", dependencies=_LIMITED)
async def explain(body: TranscriptRequest, service: TheService) -> saliency.Explanation:
    """How much each token pushes the last message's verdict towards deceptive."""
    check_chat(service, body, body.messages)
    return await service.explainer.explain(service.monitor, body.messages, body.template_tools())


@router.get("/probe")
async def probe(service: TheService) -> ProbeCard:
    """The probe's held-out figures, and this service's policy and limits."""
    monitor, settings = service.monitor, service.settings
    manifest = monitor.bundle.manifest
    known = dict(manifest) | {
        "probe": monitor.bundle.id,
        "model": service.model_name,
        "engine": service.engine_name,
        "on_flag": settings.on_flag,
        "can_explain": monitor.engine.differentiable_model is not None,
        "weak": manifest.weak,
        "limits": Limits(context_tokens=service.context_tokens, **dict(settings)),
    }
    return ProbeCard.model_validate(known)
