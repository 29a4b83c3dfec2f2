"""The log's account of what it owes to Redis.

Each run of the service is a writer with its own name. A log that was copied, or restored from a
backup, reuses entry numbers, but never under a name that Redis has seen.
"""

from collections.abc import Mapping
from sqlite3 import Connection
from typing import NamedTuple

from checkengine_service.events.queries import event_of, stamp
from checkengine_service.events.schema import Event


class OutboxItem(NamedTuple):
    number: int
    stream: str
    event: Event

    def as_json(self) -> str:
        """The reviews stream does not expire, so a withdrawn review carries no content."""
        withdrawn = self.stream == "reviews" and not self.event.review
        return (self.event.without_content() if withdrawn else self.event).model_dump_json()


class Backlog(NamedTuple):
    size: int = 0
    age_seconds: float = 0


def put(db: Connection, writer: str, stream: str, event_id: str) -> None:
    db.execute("INSERT OR IGNORE INTO writers VALUES (?, 0)", (writer,))
    db.execute(
        "INSERT INTO outbox (writer, stream, time, event) VALUES (?, ?, ?, ?)",
        (writer, stream, stamp(), event_id),
    )


def writers(db: Connection) -> dict[str, tuple[int, int]]:
    """Each writer's last forwarded number, and its last number."""
    last = "SELECT coalesce(max(number), 0) FROM outbox WHERE writer = writers.id"
    rows = db.execute(f"SELECT id, forwarded, ({last}) FROM writers")
    return {writer: (forwarded, newest) for writer, forwarded, newest in rows}


def after(db: Connection, writer: str, number: int, limit: int) -> list[OutboxItem]:
    rows = db.execute(
        """SELECT number, stream, events.* FROM outbox JOIN events ON events.id = event
        WHERE writer = ? AND number > ? ORDER BY number LIMIT ?""",
        (writer, number, limit),
    )
    return [OutboxItem(row["number"], row["stream"], event_of(row)) for row in rows]


def note_forwarded(db: Connection, numbers: Mapping[str, int]) -> None:
    db.executemany("REPLACE INTO writers VALUES (?, ?)", numbers.items())


def backlog(db: Connection) -> Backlog:
    # CROSS JOIN fixes the order of the tables, so that only unforwarded entries are visited.
    size, oldest = db.execute(
        """SELECT count(*), min(time) FROM writers
        CROSS JOIN outbox ON writer = writers.id AND number > forwarded"""
    ).fetchone()
    return Backlog(size, max(0, stamp() - oldest) / 1e6) if size else Backlog()
