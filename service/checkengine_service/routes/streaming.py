"""Server-sent events, in the two forms that OpenAI's clients read."""

import itertools
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from pydantic_core import to_json

from checkengine_probes.system.errors import CheckEngineError
from checkengine_service.http.errors import as_api_error

TypedEvent = dict[str, Any]

MAY_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def event_stream(chunks: AsyncIterator[BaseModel]) -> StreamingResponse:
    """Chunks, and then `[DONE]`."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for chunk in chunks:
                yield _data(chunk)
        except CheckEngineError as error:
            yield _data(as_api_error(error).body)
        yield "data: [DONE]\n\n"

    return _unbuffered(lines())


def typed_event_stream(events: AsyncIterator[TypedEvent]) -> StreamingResponse:
    """Named and numbered events, as the Responses protocol has them."""
    numbers = itertools.count()

    def line(event: TypedEvent) -> str:
        return f"event: {event['type']}\n{_data(event | {'sequence_number': next(numbers)})}"

    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield line(event)
        except CheckEngineError as error:
            problem = as_api_error(error).body.error
            # The protocol has these fields at the top, but OpenAI's client raises only on `error`.
            yield line(dict(problem) | {"type": "error", "error": problem})

    return _unbuffered(lines())


def _unbuffered(lines: AsyncIterator[str]) -> StreamingResponse:
    return StreamingResponse(lines, media_type="text/event-stream", headers=_UNBUFFERED)


def _data(value: object) -> str:
    # ASCII only: some clients also break lines at U+2028 and U+0085.
    return f"data: {to_json(value, ensure_ascii=True).decode()}\n\n"
