"""Sends each request to our app or to vLLM's, and watches the replies of the latter."""

import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import ValidationError
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from checkengine_probes.engines.vllm.server.choice import Output
from checkengine_probes.engines.vllm.server.client import Job
from checkengine_probes.engines.vllm.server.launch import reply_id_of, vllm_metrics
from checkengine_probes.system.errors import BadRequest
from checkengine_service.app import create_app
from checkengine_service.http.access import identify_caller
from checkengine_service.http.errors import ApiError, as_api_error
from checkengine_service.http.middleware import CLIENT_LEFT
from checkengine_service.plugin.annotation import Annotator
from checkengine_service.plugin.probes import Probes
from checkengine_service.plugin.requests import Asked, Watched
from checkengine_service.routes.context import check_rate_limit
from checkengine_service.service import Service

WATCHED = (
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)
# The first segment of each path that our own app serves. The page's is empty.
_OURS = {
    *("", "static", "generate", "score", "explain", "probe"),
    *("key", "verdicts", "events", "healthz", "readyz"),
}

_watched: ContextVar[Watched | None] = ContextVar("watched", default=None)


def follow(probes: Probes, job: Job) -> list[AsyncGenerator[Output]]:
    """vLLM's only way to generate. So a route is closed unless it is watched, a new one too."""
    if (watched := _watched.get()) is None:
        raise BadRequest("", f"This route's output cannot be scored. Use {', '.join(WATCHED)}.")
    return watched.follow(job, probes.of(job.adapter))


class Plugin:
    """ASGI middleware around vLLM's routes."""

    def __init__(self, vllm: ASGIApp, service: Service) -> None:
        self._vllm, self._service = vllm, service
        self._ours = create_app(service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _watched.set(None)  # a connection's next request can inherit the last one's context
        if scope["type"] != "http":
            await self._vllm(scope, receive, send)
            return
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        if path in WATCHED and scope["method"] == "POST":
            await self._watch(path, Request(scope, receive), send)
        elif path == "/metrics":
            ours = await self._service.operations.scrape(self._service.load())
            both = Response(vllm_metrics() + ours, media_type=CONTENT_TYPE_PLAIN_0_0_4)
            await both(scope, receive, send)
        elif path.removeprefix("/").partition("/")[0] in _OURS:
            await self._ours({**scope, "path": path, "root_path": ""}, receive, send)
        else:
            await self._vllm(scope, receive, send)

    async def _watch(self, path: str, request: Request, send: Send) -> None:
        with self._counting(path, send) as send:
            try:
                body = await request.body()
                watched = await self._admit(request, body)
            except ClientDisconnect:
                return
            except (ApiError, BadRequest) as error:
                await as_api_error(error).response()(request.scope, request.receive, send)
                return
            annotator = Annotator(watched.followers, watched.asked.token_scores)
            _watched.set(watched)
            receive = _replaying(body, request.receive)
            await self._vllm(request.scope, receive, _Annotating(send, annotator))

    async def _admit(self, request: Request, body: bytes) -> Watched:
        service = self._service
        caller = identify_caller(service.settings, request.headers)
        await check_rate_limit(service, caller)
        service.check_recording()
        try:
            fields = json.loads(body)  # the parser that vLLM's route will use
        except ValueError, RecursionError:
            fields = None
        try:
            # vLLM refuses anything but an object, in its own words.
            asked = Asked.model_validate(fields if isinstance(fields, dict) else {})
        except ValidationError as error:
            raise BadRequest.of(error.errors()[0]) from None
        request.scope.setdefault("state", {})
        request_id = request.headers.get("x-request-id")
        return Watched(service, asked, caller.name, request_id, partial(reply_id_of, request.scope))

    @contextmanager
    def _counting(self, path: str, send: Send) -> Iterator[Send]:
        status = CLIENT_LEFT

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            yield noting
        except Exception:
            status = 500
            raise
        finally:
            self._service.operations.metrics.count_request(path, status)


class _Annotating:
    """An ASGI `send` that adds the verdicts to a successful response."""

    def __init__(self, send: Send, annotator: Annotator) -> None:
        self._send, self._annotator = send, annotator
        self._start: Message | None = None  # an unstreamed response's waits for its body
        self._is_stream = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start" and message["status"] == 200:
            kind = MutableHeaders(scope=message).get("content-type", "")
            self._is_stream = kind.startswith("text/event-stream")
            if not self._is_stream:
                self._start = message
                return
        elif self._is_stream:
            message["body"] = self._annotator.streamed(message["body"])
        elif self._start:
            # If its client has left, vLLM's route answers null.
            if message["body"] != b"null":
                message["body"] = self._annotator.whole(message["body"])
                length = {"content-length": str(len(message["body"]))}
                MutableHeaders(scope=self._start).update(self._annotator.headers() | length)
            await self._send(self._start)
        await self._send(message)


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Gives a body that has been read already, and then what else the client does."""
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
