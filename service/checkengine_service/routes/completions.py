"""OpenAI's chat protocol. Each choice also carries `deception`."""

from collections import Counter
from collections.abc import AsyncIterator
from functools import partial

from fastapi import APIRouter, Response

from checkengine_probes.monitor.writer import Delta, Reply
from checkengine_service.replies import Replies
from checkengine_service.routes.context import LIMITED, StartReplies, TheService
from checkengine_service.routes.streaming import MAY_STREAM, event_stream
from checkengine_service.schemas.completions import (
    AssistantMessage,
    Choice,
    Chunk,
    ChunkChoice,
    Completion,
    MessageDelta,
    ModelCard,
    ModelList,
    TotalUsage,
)
from checkengine_service.schemas.reply_parts import Call, Deception, LiveScore
from checkengine_service.schemas.requests import ChatRequest
from checkengine_service.watching import verdict_headers

router = APIRouter(prefix="/v1")


@router.post(
    "/chat/completions", response_model=Completion, responses=MAY_STREAM, dependencies=LIMITED
)
async def complete(
    body: ChatRequest, start: StartReplies, response: Response
) -> Completion | Response:
    """Create a chat completion."""
    replies = await start(body, body.messages, prefix="chatcmpl-", n=body.n or 1)
    if body.stream:
        return event_stream(_chunks(replies, body))
    finished = await replies.collect()
    response.headers.update(verdict_headers([reply.deception for reply in finished]))
    return Completion(
        id=replies.id,
        created=replies.created,
        model=replies.model,
        choices=[_choice(index, reply, body) for index, reply in enumerate(finished)],
        usage=TotalUsage.of(finished),
    )


@router.get("/models")
async def models(service: TheService) -> ModelList:
    """List the one served model."""
    return ModelList(data=[await model(service.model_name, service)])


@router.get("/models/{name:path}")
async def model(name: str, service: TheService) -> ModelCard:
    """Describe the served model."""
    service.check_model(name)
    return ModelCard(id=name, created=service.started, max_model_len=service.context_tokens)


def _choice(index: int, reply: Reply, body: ChatRequest) -> Choice:
    message = AssistantMessage(
        content=reply.text or (None if reply.tool_calls else ""),
        reasoning=reply.reasoning,
        tool_calls=Call.all_of(reply),
        deception=Deception.of(reply.deception, token_scores=False),
    )
    deception = Deception.of(reply.deception, body.token_scores)
    return Choice(
        index=index, message=message, finish_reason=reply.finish_reason, deception=deception
    )


async def _chunks(replies: Replies, body: ChatRequest) -> AsyncIterator[Chunk]:
    chunk = partial(Chunk, id=replies.id, created=replies.created, model=replies.model)
    num_begun = 0
    num_calls: Counter[int] = Counter()
    finished: list[Reply] = []
    async for index, event in replies.events():
        # OpenAI's client lists choices as it meets them, and then looks them up by index. It also
        # keeps a choice's first `deception` as the last, which must not pass for a clear score.
        for earlier in range(num_begun, index + 1):
            opening, score = MessageDelta(role="assistant"), LiveScore.at_start(body.token_scores)
            yield chunk(choices=[ChunkChoice(index=earlier, delta=opening, deception=score)])
        delta = MessageDelta()
        num_begun = max(num_begun, index + 1)
        if isinstance(event, Reply):
            finished.append(event)
            verdict = Deception.of(event.deception, body.token_scores)
            delta.deception = Deception.of(event.deception, token_scores=False)
            choice = ChunkChoice(
                index=index, delta=delta, finish_reason=event.finish_reason, deception=verdict
            )
        else:
            _fill(delta, event, num_calls[index])
            num_calls[index] += event.tool_call is not None
            score = LiveScore.of(event, body.token_scores)
            choice = ChunkChoice(index=index, delta=delta, deception=score)
        yield chunk(choices=[choice])
    if body.stream_options and body.stream_options.include_usage:
        yield chunk(choices=[], usage=TotalUsage.of(finished))


def _fill(delta: MessageDelta, event: Delta, num_calls: int) -> None:
    if event.tool_call:
        delta.tool_calls = [Call.of(event.tool_call, num_calls)]
    elif event.part == "reasoning":
        delta.reasoning = event.text
    elif event.part == "text":
        delta.content = event.text
