"""The one path of every generated reply: admit, render, generate, apply the policy, record."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from checkengine_probes.chat.render import Message
from checkengine_probes.monitor.writer import Delta, Reply
from checkengine_probes.system.errors import BadRequest
from checkengine_service.events.schema import Exchange
from checkengine_service.http.queue import Ticket
from checkengine_service.schemas.requests import Body, Generating
from checkengine_service.service import Service
from checkengine_service.watching import Stream, watch_choices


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
        exchange = Exchange(
            id=self.id,
            request_id=request_id,
            messages=messages,
            tools=self._tools,
            latency_seconds=0,
        )
        self._watches = watch_choices(
            service.operations.recorder, service.settings, exchange, n, body.on_flag
        )
        self._outbox: asyncio.Queue[tuple[int, Delta | Reply] | Exception] = asyncio.Queue()
        self._taken: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Replies"]:
        """A bad request raises on entry, while a status can still be sent. Leaving aborts."""
        with self._service.queue.admit("", self.n) as tickets:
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
                monitor.stream(
                    prompt, sampling, body.stop or (), stop_on_flag=self._watches[0].blocks
                )
                for sampling in samplings
            ]
        except BadRequest as error:
            raise BadRequest(body.own_name(error.field), error.problem) from error

    async def _produce(self, index: int, stream: Stream, ticket: Ticket) -> None:
        watch = self._watches[index]
        ticket.has_begun = lambda: watch.has_begun
        try:
            async for event in watch.follow(stream):
                self._note_taken(None)
                if self._body.stream or isinstance(event, Reply):
                    self._outbox.put_nowait((index, event))
        except Exception as error:
            self._note_taken(error)
            self._outbox.put_nowait(error)
        finally:
            self._service.queue.tickets.discard(ticket)  # however slowly the client reads

    def _note_taken(self, refusal: Exception | None) -> None:
        if not self._taken.done():
            self._taken.set_result(refusal)
