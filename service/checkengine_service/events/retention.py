"""Keeps the log within its bounds. Reviewed and unforwarded events are spared."""

from sqlite3 import Connection

from checkengine_service.events.database import Database
from checkengine_service.events.queries import stamp
from checkengine_service.settings.operations import OperationsSettings

_BATCH = 500  # rows to a transaction: replies wait behind each one

_NOT_SPARED = """review IS NULL AND NOT EXISTS (
    SELECT 1 FROM outbox CROSS JOIN writers ON writers.id = writer
    WHERE event = events.id AND number > forwarded)"""


async def prune(database: Database, settings: OperationsSettings) -> None:
    cutoff = await database.read(_cutoff, settings)
    await database.write(_mark_survivors, cutoff)
    # Finding rows is a read: an outage of Redis can leave a great many spared ones to step over.
    while expired := await database.read(_expired, cutoff):
        await database.write(_delete, expired)
    while await database.write(_trim_outbox, settings.redis_max_events):
        pass


def _cutoff(db: Connection, settings: OperationsSettings) -> int:
    """The time of the newest event that is out of bounds."""
    by_age = stamp() - round(settings.retention_days * 86_400e6)
    surplus = db.execute(
        "SELECT time FROM events ORDER BY time DESC LIMIT 1 OFFSET ?", (settings.retention_events,)
    ).fetchone()
    return max(by_age, surplus["time"]) if surplus else by_age


def _mark_survivors(db: Connection, cutoff: int) -> None:
    """Reviewers go to flagged replies, so what outlives its neighbours is no fair sample."""
    db.execute(
        """UPDATE events INDEXED BY events_reviewed SET chosen_by = 'score'
        WHERE review IS NOT NULL AND time <= ? AND chosen_by != 'score'""",
        (cutoff,),
    )


def _expired(db: Connection, cutoff: int) -> list[tuple[str]]:
    rows = db.execute(
        f"SELECT id FROM events WHERE time <= ? AND {_NOT_SPARED} LIMIT ?", (cutoff, _BATCH)
    )
    return [(row["id"],) for row in rows]


def _delete(db: Connection, ids: list[tuple[str]]) -> None:
    # A review may have come since the read.
    db.executemany(f"DELETE FROM events WHERE id = ? AND {_NOT_SPARED}", ids)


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
