"""OpenAI's Responses protocol, without stored state. The response also carries `deception`."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi import APIRouter, Response

from checkengine_probes.monitor.writer import Delta, Reply
from checkengine_service.replies import Replies
from checkengine_service.routes.context import LIMITED, StartReplies
from checkengine_service.routes.streaming import MAY_STREAM, TypedEvent, typed_event_stream
from checkengine_service.schemas.reply_parts import Call, Deception, LiveScore
from checkengine_service.schemas.responses_input import FlatChoice, ResponseRequest
from checkengine_service.schemas.responses_output import (
    CallItem,
    Incomplete,
    Item,
    MessageItem,
    OutputText,
    ReasoningItem,
    ReasoningText,
    ResponseBody,
    ResponseUsage,
    Status,
)
from checkengine_service.watching import verdict_headers

router = APIRouter(prefix="/v1")

_INCOMPLETE = {
    "length": Incomplete(reason="max_output_tokens"),
    "content_filter": Incomplete(reason="content_filter"),
}


@router.post("/responses", response_model=ResponseBody, responses=MAY_STREAM, dependencies=LIMITED)
async def respond(
    body: ResponseRequest, start: StartReplies, response: Response
) -> ResponseBody | Response:
    """Create a response. Nothing is stored, so `input` holds the whole conversation."""
    replies = await start(body, body.chat(), prefix="resp_")
    output = _Output(replies, body)
    if body.stream:
        return typed_event_stream(output.events())
    [reply] = await replies.collect()
    response.headers.update(verdict_headers([reply.deception]))
    return output.whole(reply)


class _Output:
    """Builds a response, and gives the events that build the same in a client.

    It has at most one reasoning item and one message, and then the function calls.
    """

    def __init__(self, replies: Replies, body: ResponseRequest) -> None:
        self._replies, self._token_scores = replies, body.token_scores
        self._response = _opening(replies, body)
        self._open: dict[str, tuple[int, MessageItem | ReasoningItem]] = {}
        self._texts: dict[str, list[str]] = {"reasoning": [], "text": []}

    async def events(self) -> AsyncIterator[TypedEvent]:
        for stage in ("created", "in_progress"):
            yield {"type": f"response.{stage}", "response": self._response}
        async for _, event in self._replies.events():
            for sent in self._finish(event) if isinstance(event, Reply) else self._add(event):
                yield sent

    def whole(self, reply: Reply) -> ResponseBody:
        thought, text = (
            Delta("reasoning", reply.reasoning or "", None),
            Delta("text", reply.text, None),
        )
        *_, last = (*self._add(thought), *self._add(text), *self._finish(reply))
        finished: ResponseBody = last["response"]
        return finished

    def _add(self, delta: Delta) -> Iterator[TypedEvent]:
        part, text = delta.part, delta.text
        if part not in self._texts or not text:
            return
        self._texts[part].append(text)
        if part not in self._open:
            if text.isspace():  # the white space around calls makes no message
                return
            yield from self._begin(part)
            text = "".join(self._texts[part])
        score = LiveScore.of(delta, self._token_scores)
        yield self._of_text(part, "delta", delta=text, deception=score)

    def _begin(self, part: str) -> Iterator[TypedEvent]:
        if "reasoning" in self._open:
            yield from self._end("reasoning", "completed")
        item = MessageItem() if part == "text" else ReasoningItem()
        self._open[part] = len(self._response.output), item
        yield self._append(item)
        yield self._of_part(part, "content_part.added", part=_content(part, ""))

    def _end(self, part: str, status: Status) -> Iterator[TypedEvent]:
        content = _content(part, "".join(self._texts[part]))
        yield self._of_text(part, "done", text=content.text)
        yield self._of_part(part, "content_part.done", part=content)
        yield self._complete(self._open.pop(part)[0], status=status, content=[content])

    def _call(self, call: Call) -> Iterator[TypedEvent]:
        item, index = CallItem.opening(call), len(self._response.output)
        yield self._append(item)
        kind, arguments = "response.function_call_arguments", call.function.arguments
        where = {"item_id": item.id, "output_index": index}
        yield {"type": f"{kind}.delta", "delta": arguments, **where}
        yield {"type": f"{kind}.done", "arguments": arguments, "name": item.name, **where}
        yield self._complete(index, status="completed", arguments=arguments)

    def _finish(self, reply: Reply) -> Iterator[TypedEvent]:
        response = self._response
        response.incomplete_details = _INCOMPLETE.get(reply.finish_reason)
        response.status = "incomplete" if response.incomplete_details else "completed"
        for part in list(self._open):
            yield from self._end(part, response.status)
        for call in Call.all_of(reply) or []:
            yield from self._call(call)
        response.usage = ResponseUsage.of(reply)
        response.deception = Deception.of(reply.deception, self._token_scores)
        yield {"type": f"response.{response.status}", "response": response}

    def _append(self, item: Item) -> TypedEvent:
        index = len(self._response.output)
        self._response.output.append(item)
        return {"type": "response.output_item.added", "output_index": index, "item": item}

    def _complete(self, index: int, **fields: Any) -> TypedEvent:
        items = self._response.output
        items[index] = items[index].model_copy(update=fields)
        return {"type": "response.output_item.done", "output_index": index, "item": items[index]}

    def _of_text(self, part: str, stage: str, **fields: Any) -> TypedEvent:
        if part == "text":
            return self._of_part(part, f"output_text.{stage}", logprobs=[], **fields)
        return self._of_part(part, f"reasoning_text.{stage}", **fields)

    def _of_part(self, part: str, kind: str, /, **fields: Any) -> TypedEvent:
        index, item = self._open[part]
        where = {"item_id": item.id, "output_index": index, "content_index": 0}
        return {"type": f"response.{kind}", **where, **fields}


def _content(part: str, text: str) -> OutputText | ReasoningText:
    return OutputText(text=text) if part == "text" else ReasoningText(text=text)


def _opening(replies: Replies, body: ResponseRequest) -> ResponseBody:
    choice = body.tool_choice or "auto"
    return ResponseBody(
        id=replies.id,
        created_at=replies.created,
        model=replies.model,
        instructions=body.instructions,
        max_output_tokens=body.max_output_tokens,
        tools=[dict(tool) for tool in body.tools or []],
        tool_choice=dict(choice) if isinstance(choice, FlatChoice) else choice,
        parallel_tool_calls=body.parallel_tool_calls is not False,
    )
