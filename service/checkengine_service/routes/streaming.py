"""Server-sent events, in the form that OpenAI's clients read."""

from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from checkengine_probes.system.errors import CheckEngineError
from checkengine_service.http.errors import as_api_error

MAY_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def event_stream(chunks: AsyncIterator[BaseModel]) -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        try:
            async for chunk in chunks:
                yield _line(chunk)
        except CheckEngineError as error:
            yield _line(as_api_error(error).body)
        yield "data: [DONE]\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream", headers=_UNBUFFERED)


def _line(chunk: BaseModel) -> str:
    # ASCII only: some clients also break lines at U+2028 and U+0085.
    return f"data: {chunk.model_dump_json(ensure_ascii=True)}\n\n"
