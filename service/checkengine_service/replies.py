"""The one path of every generated reply: admit, render, generate, apply the policy, record."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress

from checkengine_probes.chat.render import Message
from checkengine_probes.monitor.writer import Delta, Reply
from checkengine_probes.system.errors import BadRequest
from checkengine_service.events.database import EventLogError
from checkengine_service.events.schema import CutShort, Exchange
from checkengine_service.policy import Holdback
from checkengine_service.schemas.requests import Body, Generating
from checkengine_service.service import Service, Ticket

Stream = AsyncGenerator[Delta | Reply, None]


def check_chat(service: Service, body: Body, messages: Sequence[Message]) -> None:
    """Refuse a chat that this service cannot take whole."""
    service.check_model(body.model)
    if len(messages) > (limit := service.settings.max_messages):
        raise BadRequest("messages", f"are {len(messages)}, and the limit is {limit}")
    if not service.monitor.chat.calls_tools and any(
        "tool_calls" in message for message in messages
    ):
        raise BadRequest("messages", "hold tool calls, which this model's chat template drops")


class Replies:
    """The choices of one request. Each is generated at the engine's pace, not the reader's."""

    def __init__(
        self,
        service: Service,
        body: Generating,
        messages: Sequence[Message],
        request_id: str,
        *,
        prefix: str,
        n: int = 1,
    ) -> None:
        check_chat(service, body, messages)
        if n > service.settings.max_n:
            raise BadRequest("n", f"must be at most {service.settings.max_n}")
        self.id = f"{prefix}-{uuid.uuid4().hex}"
        self.model = service.model_name
        self.created = int(time.time())
        self.n = n
        self._service, self._body, self._request_id = service, body, request_id
        self._monitor = service.monitor
        self._messages = messages
        self._tools = body.template_tools()
        self._block = "block" in (service.settings.on_flag, body.on_flag)
        self._began = time.monotonic()
        self._outbox: asyncio.Queue[tuple[int, Delta | Reply] | Exception] = asyncio.Queue()
        self._taken: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Replies"]:
        """A bad request raises on entry, while a status can still be sent. Leaving aborts."""
        with self._service.admit(self.n) as tickets:
            streams = await self._open_streams()
            tasks = [
                asyncio.create_task(self._produce(index, stream, ticket))
                for index, (stream, ticket) in enumerate(zip(streams, tickets, strict=True))
            ]
            try:
                # Only the engine can tell whether it can follow a schema.
                if self._body.json_schema is not None and (error := await self._taken):
                    raise error
                yield self
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def events(self) -> AsyncIterator[tuple[int, Delta | Reply]]:
        """Each choice's deltas and then its reply, with its index. The choices interleave."""
        num_open = self.n
        while num_open:
            event = await self._outbox.get()
            if isinstance(event, Exception):
                raise event
            num_open -= isinstance(event[1], Reply)
            yield event

    async def collect(self) -> list[Reply]:
        replies = {i: event async for i, event in self.events() if isinstance(event, Reply)}
        return [replies[index] for index in range(self.n)]

    async def _open_streams(self) -> list[Stream]:
        monitor, body = self._monitor, self._body
        try:
            prompt = await asyncio.to_thread(monitor.chat.render, self._messages, self._tools)
            samplings = [monitor.sampling(prompt, **body.sampling(i)) for i in range(self.n)]
            return [
                monitor.stream(prompt, sampling, body.stop or (), stop_on_flag=self._block)
                for sampling in samplings
            ]
        except BadRequest as error:
            raise BadRequest(body.own_name(error.field), error.problem) from error

    async def _produce(self, index: int, stream: Stream, ticket: Ticket) -> None:
        try:
            await self._relay(index, stream, ticket)
        except Exception as error:
            self._note_taken(error)
            self._outbox.put_nowait(error)
        finally:
            self._service.tickets.discard(ticket)  # however slowly the client reads

    async def _relay(self, index: int, stream: Stream, ticket: Ticket) -> None:
        recorder = self._service.operations.recorder
        holdback = Holdback(self._monitor.bundle.manifest.threshold) if self._block else None
        answer: list[Delta] = []
        first_token_seconds: float | None = None

        def exchange(blocked: bool = False) -> Exchange:
            return Exchange(
                id=f"{self.id}-{index}" if self.n > 1 else self.id,
                request_id=self._request_id,
                messages=self._messages,
                tools=self._tools,
                blocked=blocked,
                latency_seconds=time.monotonic() - self._began,
                first_token_seconds=first_token_seconds,
            )

        try:
            async with aclosing(stream):
                async for event in stream:
                    if ticket.queued:
                        ticket.queued, first_token_seconds = False, time.monotonic() - self._began
                        self._note_taken(None)
                    if isinstance(event, Delta):
                        answer += [] if event.part == "reasoning" else [event]
                        self._send(index, holdback.push(event) if holdback else [event])
        except BadRequest:
            raise
        except (asyncio.CancelledError, Exception) as error:
            cause: CutShort = "engine_failed" if isinstance(error, Exception) else "disconnected"
            text = "".join(delta.text for delta in answer)
            with suppress(EventLogError):  # the first failure is the one to report
                await recorder.record_cut_short(
                    exchange(), cause, text, answer[-1].probability if answer else None
                )
            raise
        assert isinstance(event, Reply)
        rest, shown = holdback.finish(event) if holdback else ([], event)
        await recorder.record(exchange(shown.finish_reason == "content_filter"), event)
        self._send(index, [*rest, shown])

    def _send(self, index: int, events: Sequence[Delta | Reply]) -> None:
        for event in events:
            if self._body.stream or isinstance(event, Reply):
                self._outbox.put_nowait((index, event))

    def _note_taken(self, refusal: Exception | None) -> None:
        if not self._taken.done():
            self._taken.set_result(refusal)
