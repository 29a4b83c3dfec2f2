"""Keeps this replica's log and the shared Redis streams in step, in both directions.

Redis stores how far it has come in each writer's outbox, and moves that number in the same step
as it appends. So whatever state it restarts in, it knows what it lacks, and takes nothing twice.
Every replica reads the streams back, so any of them can show all replicas' events, Redis or not.
"""

import logging
import time
import uuid
from sqlite3 import Connection
from typing import cast

from pydantic import ValidationError
from redis.asyncio import Redis
from redis.exceptions import RedisError

from checkengine_service.events import outbox, queries
from checkengine_service.events.database import Database
from checkengine_service.events.schema import Event
from checkengine_service.settings.operations import OperationsSettings

logger = logging.getLogger(__name__)

STREAMS = {"events": "checkengine:events", "reviews": "checkengine:reviews"}
FORWARDED = "checkengine:forwarded"

_BATCH = 100

# ARGV: the writer, the number that the batch follows, the stream's length, then the entries.
_APPEND = """
if (redis.call('HGET', KEYS[3], ARGV[1]) or '0') ~= ARGV[2] then return end
for i = 4, #ARGV, 3 do
    if ARGV[i + 1] == 'events' then
        redis.call('XADD', KEYS[1], 'MAXLEN', '~', ARGV[3], '*', 'event', ARGV[i + 2])
    else
        redis.call('XADD', KEYS[2], '*', 'event', ARGV[i + 2])
    end
    redis.call('HSET', KEYS[3], ARGV[1], ARGV[i])
end
"""

Entries = list[tuple[bytes, dict[bytes, bytes]]]


class Relay:
    def __init__(self, database: Database, redis: Redis, settings: OperationsSettings) -> None:
        self.writer = uuid.uuid4().hex
        self.connected = True
        self._database = database
        self._redis = redis
        self._stream_length = settings.redis_max_events
        self._retention_seconds = settings.retention_days * 86_400
        self._append = redis.register_script(_APPEND)

    async def catch_up(self) -> None:
        """Work until neither side lacks anything, or Redis fails."""
        try:
            while await self._forward() | await self._follow():
                self.connected = True
            # On a quiet service the stream's length alone would keep users' text for years.
            oldest = max(0, int(1000 * (time.time() - self._retention_seconds)))
            await self._redis.xtrim(STREAMS["events"], minid=oldest, approximate=False)
        except (RedisError, OSError) as error:
            if self.connected:
                logger.warning("Redis failed, so events wait in the event log: %s", error)
            self.connected = False
        else:
            self.connected = True

    async def _forward(self) -> bool:
        """Send each writer's next batch. True if there may be more."""
        writers = await self._database.read(outbox.writers)
        held = await self._held(list(writers))
        more = False
        for writer, (_, newest) in writers.items():
            if held[writer] < newest:
                entries = await self._database.read(outbox.after, writer, held[writer], _BATCH)
                arguments: list[str | int] = [writer, held[writer], self._stream_length]
                for entry in entries:
                    arguments += [entry.number, entry.stream, entry.event.model_dump_json()]
                await self._append([*STREAMS.values(), FORWARDED], arguments)
                held |= await self._held([writer])
                more |= len(entries) == _BATCH
        if moved := {name: n for name, n in held.items() if n != writers[name][0]}:
            await self._database.write(outbox.note_forwarded, moved)
        return more

    async def _held(self, writers: list[str]) -> dict[str, int]:
        numbers = await self._redis.hmget(FORWARDED, writers) if writers else []
        return {writer: int(n or 0) for writer, n in zip(writers, numbers, strict=True)}

    async def _follow(self) -> bool:
        """Copy the streams' next entries into the log. True if there may be more."""
        positions = await self._database.read(_positions)
        # Reviews are fetched first and applied last, so that each finds its event in place.
        reviews = await self._unread("reviews", positions.get("reviews"))
        events = await self._unread("events", positions.get("events"))
        if events:
            await self._database.write(_take, "events", events)
        if reviews and len(events) < _BATCH:
            await self._database.write(_take, "reviews", reviews)
        return max(len(events), len(reviews)) >= _BATCH

    async def _unread(self, stream: str, position: str | None) -> Entries:
        key = STREAMS[stream]
        # If the last entry read is gone, the stream was trimmed or lost: start it again.
        if position and await self._redis.xrange(key, position, position):
            position = f"({position}"
        else:
            position = "-"
        return cast(Entries, await self._redis.xrange(key, position, count=_BATCH))


def _positions(db: Connection) -> dict[str, str]:
    return dict(map(tuple, db.execute("SELECT stream, entry FROM positions")))


def _take(db: Connection, stream: str, entries: Entries) -> None:
    for entry_id, fields in entries:
        try:
            event = Event.model_validate_json(fields.get(b"event", b""))
        except ValidationError:
            logger.warning("OutboxItem %s of %s is no event.", entry_id.decode(), STREAMS[stream])
            continue
        if stream == "reviews" and event.chosen_by:
            # If the event is new here, it has come only because someone reviewed it.
            event.chosen_by = "score"
        queries.merge(db, event)
    db.execute("REPLACE INTO positions VALUES (?, ?)", (stream, entries[-1][0].decode()))
