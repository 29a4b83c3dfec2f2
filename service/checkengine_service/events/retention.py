"""Keeps the log within its bounds of age and size. Reviewed events are spared."""

from sqlite3 import Connection

from checkengine_service.events.clock import Clock
from checkengine_service.events.database import Database
from checkengine_service.events.schema import CONTENT
from checkengine_service.settings.operations import OperationsSettings

_BATCH = 500  # rows to a transaction: replies wait behind each one

_UNSENT = "outbox CROSS JOIN writers ON writers.id = writer AND number > forwarded"
# Other replicas keep a reviewed event until they hear that the review was withdrawn.
_EXPIRED = f"""time <= :too_old AND review IS NULL AND NOT EXISTS (
    SELECT 1 FROM {_UNSENT} WHERE event = events.id AND stream = 'reviews')"""
_SURPLUS = f"""time <= :too_many AND review IS NULL AND NOT EXISTS (
    SELECT 1 FROM {_UNSENT} WHERE event = events.id AND (stream = 'reviews' OR :has_redis))"""

Bounds = dict[str, int]


async def prune(database: Database, settings: OperationsSettings, clock: Clock) -> None:
    """Delete what is too old, and the surplus unless Redis has yet to receive it."""
    bounds = {
        "too_old": await database.write(clock.advance),
        "too_many": await database.read(_newest_surplus, settings.retention_events),
        "has_redis": settings.redis_url is not None,
    }
    await database.write(_mark_survivors, bounds)
    await database.write(_empty_withdrawn, bounds)
    for condition in (_EXPIRED, _SURPLUS):
        # Finding rows is a read: an outage of Redis can leave a great many spared ones to pass.
        while ids := await database.read(_find, condition, bounds):
            await database.write(_delete, condition, bounds, ids)
    while await database.write(_trim_outbox, settings.redis_max_events):
        pass
    await database.erase_deleted()


def _newest_surplus(db: Connection, num_kept: int) -> int:
    query = "SELECT time FROM events ORDER BY time DESC LIMIT 1 OFFSET ?"
    row = db.execute(query, (num_kept,)).fetchone()
    return int(row["time"]) if row else -1


def _mark_survivors(db: Connection, bounds: Bounds) -> None:
    """Reviewers go to flagged replies, so what outlives its neighbours is no fair sample."""
    db.execute(
        """UPDATE events INDEXED BY events_reviewed SET chosen_by = 'score'
        WHERE review IS NOT NULL AND time <= max(:too_old, :too_many) AND chosen_by != 'score'""",
        bounds,
    )


def _empty_withdrawn(db: Connection, bounds: Bounds) -> None:
    """An event that stays only to tell Redis of a withdrawn review needs no content for that."""
    db.execute(
        f"""UPDATE events SET {", ".join(f"{name} = NULL" for name in CONTENT)}
        WHERE id IN (SELECT event FROM {_UNSENT} WHERE stream = 'reviews')
        AND review IS NULL AND +time <= :too_old""",
        bounds,
    )


def _find(db: Connection, condition: str, bounds: Bounds) -> list[str]:
    rows = db.execute(f"SELECT id FROM events WHERE {condition} LIMIT {_BATCH}", bounds)
    return [row["id"] for row in rows]


def _delete(db: Connection, condition: str, bounds: Bounds, ids: list[str]) -> None:
    # A review may have come since the read.
    rows = [{**bounds, "id": event_id} for event_id in ids]
    db.executemany(f"DELETE FROM events WHERE id = :id AND {condition}", rows)


def _trim_outbox(db: Connection, stream_length: int) -> bool:
    """An emptied Redis is refilled with no more events than its stream would keep."""
    deleted = db.execute(
        """DELETE FROM outbox WHERE number IN (
            SELECT number FROM writers CROSS JOIN outbox ON writer = writers.id
            WHERE stream = 'events'
            AND number <= min(forwarded, (SELECT max(number) FROM outbox) - ?) LIMIT ?)""",
        (stream_length, _BATCH),
    ).rowcount
    db.execute("DELETE FROM writers WHERE NOT EXISTS (SELECT 1 FROM outbox WHERE writer = id)")
    return deleted == _BATCH
