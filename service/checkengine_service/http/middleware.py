"""The one middleware: it admits a request, reads its body, and cancels it if the client leaves."""

import asyncio
import logging
import re
import uuid
from collections.abc import Callable

from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from checkengine_service.http.access import check_site
from checkengine_service.http.errors import ApiError, as_api_error, try_later
from checkengine_service.settings.server import ServerSettings

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499
_BODY_SECONDS = 60
_REQUEST_ID = re.compile(r"[ -~]{1,200}")


class Gate:
    def __init__(
        self, app: ASGIApp, settings: ServerSettings, count: Callable[[str, int], None]
    ) -> None:
        self._app, self._settings, self._count = app, settings, count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        given = request.headers.get("x-request-id", "")
        request.state.request_id = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex
        answer = _Answer(send, request.state.request_id)
        try:
            check_site(self._settings, scope["path"], request.headers)
            body = await _read_body(request, self._settings.max_body_bytes)
            await self._run_while_connected(scope, body, receive, answer)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # only the end of the drain does this
            if answer.status is None:
                stopping = try_later(503, "The service stopped before the reply ended.", "draining")
                await stopping.response()(scope, receive, answer)
        except Exception as error:
            if not isinstance(error, ApiError):
                logger.exception("A request failed")
            if answer.status is None:
                await as_api_error(error).response()(scope, receive, answer)
        finally:
            self._count(scope["path"], answer.status or CLIENT_LEFT)

    async def _run_while_connected(
        self, scope: Scope, body: bytes, receive: Receive, answer: _Answer
    ) -> None:
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, replay.get, answer))
        # With the body read, the next message says that the client left or has its answer.
        left = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            if not answer.complete:
                work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()


class _Answer:
    """An ASGI `send` that adds the request id and notes how far the response has come."""

    def __init__(self, send: Send, request_id: str) -> None:
        self.status: int | None = None
        self.complete = False
        self._send, self._request_id = send, request_id

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            MutableHeaders(scope=message)["X-Request-ID"] = self._request_id
        await self._send(message)
        self.complete = message["type"] == "http.response.body" and not message.get("more_body")


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"body: is over the limit of {limit} bytes", code="body_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"body: did not arrive within {_BODY_SECONDS} seconds") from None
    if body:
        _check_json(request.headers, body)
    return bytes(body)


def _check_json(headers: Headers, body: bytearray) -> None:
    """Python's own parser lets NaN, lone surrogates and very deep nesting through."""
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send JSON, with the header `Content-Type: application/json`.")
    try:
        from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"body: is not valid JSON: {error}") from None
