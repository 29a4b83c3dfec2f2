"""The event log of a running service: its file, its relay to Redis and their upkeep."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from sqlite3 import Connection

from redis.asyncio import Redis

from checkengine_service.events import outbox, queries
from checkengine_service.events.clock import Clock
from checkengine_service.events.database import Database, EventLogError
from checkengine_service.events.relay import Relay
from checkengine_service.events.retention import prune
from checkengine_service.events.schema import Event, EventPage, EventQuery, ReviewBody
from checkengine_service.settings.operations import OperationsSettings

logger = logging.getLogger(__name__)

_RELAY_SECONDS, _RECOVER_SECONDS, _PRUNE_SECONDS, _FAREWELL_SECONDS = 0.5, 1, 60, 3


class EventLog:
    def __init__(self, settings: OperationsSettings, redis: Redis | None) -> None:
        self._settings = settings
        self._database = Database(settings.event_log)
        self._clock = Clock(settings.retention_days)
        self._relay = redis and Relay(self._database, redis, settings)
        self._chores: list[asyncio.Task[None]] = []

    def start(self) -> None:
        chores = [_repeat(self.prune, _PRUNE_SECONDS)]
        chores.append(_repeat(self._database.recover, _RECOVER_SECONDS))
        if self._relay:
            chores.append(_repeat(self._relay.catch_up, _RELAY_SECONDS))
        self._chores = [asyncio.create_task(chore) for chore in chores]

    async def close(self) -> None:
        """Finish pending writes, try once more to forward them, and close the file."""
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        if self._relay:
            with suppress(TimeoutError, EventLogError):
                async with asyncio.timeout(_FAREWELL_SECONDS):
                    await self._database.write(lambda _: None)  # waits behind the pending writes
                    await self._relay.catch_up()
        await self._database.close()
        self._relay = None  # so that closing twice is harmless

    async def prune(self) -> None:
        await prune(self._database, self._settings, self._clock)

    async def add(self, event: Event) -> None:
        def work(db: Connection) -> None:
            queries.add(db, event)
            self._owe(db, "events", event)

        await self._database.write(work)

    async def review(self, event_id: str, mark: ReviewBody) -> Event | None:
        def work(db: Connection) -> Event | None:
            if event := queries.review(db, event_id, mark):
                self._owe(db, "reviews", event)
            return event

        return await self._database.write(work)

    async def page(self, query: EventQuery) -> EventPage:
        return await self._database.read(queries.page, query)

    async def verdicts(self, reply_id: str, key: str) -> list[Event]:
        """One reply's events in the order of its choices; none if another key made it.

        They are whole, with any stored text and with the `sentences` that a block withheld.
        """
        return await self._database.read(queries.of_reply, reply_id, key)

    async def backlog(self) -> outbox.Backlog:
        if self._relay:
            with suppress(EventLogError):  # a broken log must not hide the metric that says so
                return await self._database.read(outbox.backlog)
        return outbox.Backlog()

    @property
    def failure(self) -> str | None:
        return self._database.failure

    @property
    def redis_up(self) -> bool | None:
        return self._relay.connected if self._relay else None

    def _owe(self, db: Connection, stream: str, event: Event) -> None:
        if self._relay:
            outbox.put(db, self._relay.writer, stream, event.id)


async def _repeat(chore: Callable[[], Awaitable[None]], pause_seconds: float) -> None:
    task = asyncio.current_task()
    # A library's own timeout can swallow a cancellation, but the task still remembers it.
    while task and not task.cancelling():
        try:
            await chore()
        except Exception:
            logger.exception("Upkeep of the event log failed, and will be tried again.")
        await asyncio.sleep(pause_seconds)
