"""OpenAI's chat protocol. Each choice also carries `deception`."""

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
        content=None if _is_only_calls(reply) else reply.text,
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
    messages = [_StreamedMessage() for _ in range(replies.n)]
    finished: list[Reply] = []
    async for index, event in replies.events():
        # OpenAI's client lists choices as it meets them, and then looks them up by index. It also
        # keeps a choice's first `deception` as the last, which must not pass for a clear score.
        for earlier in range(num_begun, index + 1):
            opening, score = MessageDelta(role="assistant"), LiveScore.at_start(body.token_scores)
            yield chunk(choices=[ChunkChoice(index=earlier, delta=opening, deception=score)])
        num_begun = max(num_begun, index + 1)
        if isinstance(event, Reply):
            finished.append(event)
            verdict = Deception.of(event.deception, body.token_scores)
            delta = messages[index].finish(event)
            choice = ChunkChoice(
                index=index, delta=delta, finish_reason=event.finish_reason, deception=verdict
            )
        else:
            delta, score = messages[index].add(event), LiveScore.of(event, body.token_scores)
            choice = ChunkChoice(index=index, delta=delta, deception=score)
        yield chunk(choices=[choice])
    if body.stream_options and body.stream_options.include_usage:
        yield chunk(choices=[], usage=TotalUsage.of(finished))


class _StreamedMessage:
    """Gives the deltas of one choice. Its text waits for as long as it is only white space."""

    def __init__(self) -> None:
        self._num_calls = 0
        self._waiting = ""
        self._has_words = False

    def add(self, event: Delta) -> MessageDelta:
        if event.tool_call:
            self._num_calls += 1
            return MessageDelta(tool_calls=[Call.of(event.tool_call, self._num_calls - 1)])
        if event.part == "reasoning":
            return MessageDelta(reasoning=event.text)
        self._waiting += event.text
        self._has_words |= bool(event.text.strip())
        if event.part != "text" or not self._has_words:
            return MessageDelta()
        content, self._waiting = self._waiting, ""
        return MessageDelta(content=content)

    def finish(self, reply: Reply) -> MessageDelta:
        return MessageDelta(
            content=None if _is_only_calls(reply) else self._waiting or None,
            deception=Deception.of(reply.deception, token_scores=False),
        )


def _is_only_calls(reply: Reply) -> bool:
    """White space around calls is no content: OpenAI's client would parse it as the answer."""
    return bool(reply.tool_calls) and not reply.text.strip()
