"""Keeps this replica's log and the shared Redis streams in step, in both directions.

Redis stores how far it has come in each writer's outbox, and moves that number in the same step
as it appends. So whatever state it restarts in, it knows what it lacks, and takes nothing twice.
Every replica reads the streams back, so any of them can show all replicas' events, Redis or not.
"""

import logging
import uuid
from typing import cast

from redis.asyncio import Redis
from redis.exceptions import RedisError, ResponseError

from checkengine_service.events import clock, inbox, outbox
from checkengine_service.events.database import Database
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


class Relay:
    def __init__(self, database: Database, redis: Redis, settings: OperationsSettings) -> None:
        self.writer = uuid.uuid4().hex
        self.connected = True
        self._database = database
        self._redis = redis
        self._stream_length = settings.redis_max_events
        self._retention = round(settings.retention_days * clock.DAY)
        self._append = redis.register_script(_APPEND)

    async def catch_up(self) -> None:
        """Work until neither side lacks anything, or Redis fails."""
        try:
            while await self._exchange():
                self.connected = True
        except (RedisError, OSError) as error:
            if self.connected:
                logger.warning("Redis failed, so events wait in the event log: %s", error)
            self.connected = False
        else:
            self.connected = True

    async def _exchange(self) -> bool:
        """Move a batch each way, and drop what has expired. True if there may be more."""
        try:
            more = await self._forward()
        except ResponseError:
            # A full Redis refuses to append, and only trimming makes room.
            await self._follow()
            await self._trim()
            raise
        return more | await self._follow() | await self._trim()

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
                    arguments += [entry.number, entry.stream, entry.as_json()]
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
        positions = await self._database.read(inbox.positions)
        # Reviews are fetched first and applied last, so that each finds its event in place.
        reviews = await self._unread("reviews", positions.get("reviews"))
        events = await self._unread("events", positions.get("events"))
        if events:
            await self._database.write(inbox.take_events, events)
        if reviews and len(events) < _BATCH:
            await self._database.write(inbox.take_reviews, reviews, self.writer)
        return max(len(events), len(reviews)) >= _BATCH

    async def _unread(self, stream: str, position: str | None) -> inbox.Entries:
        key = STREAMS[stream]
        # If the last entry read is gone, the stream was trimmed or lost: start it again.
        if position and await self._redis.xrange(key, position, position):
            position = f"({position}"
        else:
            position = "-"
        return cast(inbox.Entries, await self._redis.xrange(key, position, count=_BATCH))

    async def _trim(self) -> bool:
        """Drop expired and superseded entries. True if there may be more."""
        # Either clock may be ahead, so an entry must be too old by both.
        seconds, _ = await self._redis.time()
        now = min(seconds * 10**6, await self._database.read(clock.believed_time))
        too_old = max(0, now - self._retention)
        await self._redis.xtrim(STREAMS["events"], minid=too_old // 1000, approximate=False)
        await self._redis.xtrim(STREAMS["events"], maxlen=self._stream_length)
        if due := await self._database.read(inbox.due, too_old, _BATCH):
            for stream, entry in due:
                await self._redis.xdel(STREAMS[stream], entry)
            await self._database.write(inbox.note_dropped, due)
        return len(due) == _BATCH
