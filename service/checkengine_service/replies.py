"""The one path of every generated reply: admit, render, generate, apply the policy, record."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from checkengine_probes.chat.grammar import grammar_for
from checkengine_probes.chat.render import Message, Prompt
from checkengine_probes.monitor.writer import Delta, Reply
from checkengine_probes.system.errors import BadRequest
from checkengine_service.events.schema import Exchange
from checkengine_service.http.queue import Ticket
from checkengine_service.schemas.requests import Body, Generating
from checkengine_service.service import Service
from checkengine_service.watching import Stream, watch_choices


@dataclass(frozen=True)
class Asker:
    """Who made a request: its id, and the name of its key."""

    request_id: str
    key: str

    def exchange(self, reply_id: str, body: Body, messages: Sequence[Message]) -> Exchange:
        return Exchange(
            id=reply_id,
            request_id=self.request_id,
            messages=messages,
            tools=body.template_tools(),
            options=body.template_options(),
            key=self.key,
            user=body.user or body.safety_identifier,
            metadata=body.metadata,
        )


class Replies:
    """The choices of one request. Each is generated at the engine's pace, not the reader's."""

    def __init__(
        self,
        service: Service,
        asker: Asker,
        body: Generating,
        messages: Sequence[Message],
        *,
        prefix: str,
        n: int = 1,
    ) -> None:
        service.check_chat(body.model, messages)
        service.check_recording()
        if n > service.settings.max_n:
            raise BadRequest("n", f"must be at most {service.settings.max_n}")
        self.id = prefix + uuid.uuid4().hex
        self.model = service.model_name
        self.created = int(time.time())
        self.n = n
        self._monitor, self._queue, self._body = service.monitor, service.queue, body
        self._exchange = asker.exchange(self.id, body, messages)
        recorder = service.operations.recorder
        self._watches = watch_choices(recorder, service.settings, self._exchange, n, body.on_flag)
        self._outbox: asyncio.Queue[tuple[int, Delta | Reply] | Exception] = asyncio.Queue()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Replies]:
        """A bad request raises on entry, while a status can still be sent. Leaving aborts."""
        with self._queue.admit(self._exchange.key, self.n) as tickets:
            streams = await self._open_streams()
            tasks = [
                asyncio.create_task(self._produce(index, stream, ticket))
                for index, (stream, ticket) in enumerate(zip(streams, tickets, strict=True))
            ]
            try:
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
        prompt, grammar = await asyncio.to_thread(self._prepare)
        return [
            monitor.stream(
                prompt,
                monitor.sampling(prompt, grammar=grammar, **body.sampling(index)),
                body.stop or (),
                stop_on_flag=watch.blocks,
                tenant=self._exchange.key,
            )
            for index, watch in enumerate(self._watches)
        ]

    def _prepare(self) -> tuple[Prompt, str | None]:
        chat, exchange = self._monitor.chat, self._exchange
        prompt = chat.render(exchange.messages, exchange.tools, exchange.options)
        return prompt, grammar_for(chat, prompt, self._body.constraint(), exchange.key)

    async def _produce(self, index: int, stream: Stream, ticket: Ticket) -> None:
        watch = self._watches[index]
        ticket.has_begun = lambda: watch.has_begun
        try:
            async for event in watch.follow(stream):
                if self._body.stream or isinstance(event, Reply):
                    self._outbox.put_nowait((index, event))
        except Exception as error:
            self._outbox.put_nowait(error)
        finally:
            self._queue.tickets.discard(ticket)  # however slowly the client reads
