"""Takes entries of Redis's streams into the log, and notes which of them Redis must drop.

Redis itself trims the events stream by when an entry arrived. That leaves the events that arrived
late, and the reviews stream, which keeps only each event's latest review.
"""

import logging
from collections.abc import Iterator
from sqlite3 import Connection

from pydantic import ValidationError

from checkengine_service.events import outbox, queries
from checkengine_service.events.schema import Event

logger = logging.getLogger(__name__)

Entries = list[tuple[bytes, dict[bytes, bytes]]]

_LATE_MICROSECONDS = 60 * 10**6


def positions(db: Connection) -> dict[str, str]:
    """The last entry taken from each stream."""
    return dict(map(tuple, db.execute("SELECT stream, entry FROM positions")))


def take_events(db: Connection, entries: Entries) -> None:
    for entry, event in _read(db, "events", entries):
        queries.merge(db, event)
        time = queries.stamp(event.time)
        if 1000 * _order(entry)[0] > time + _LATE_MICROSECONDS:
            _expire(db, "events", entry, time)


def take_reviews(db: Connection, entries: Entries, writer: str) -> None:
    for entry, event in _read(db, "reviews", entries):
        if not _note_latest(db, entry, event):
            continue
        if not event.review and event == event.without_content():
            queries.merge_review(db, event)
            continue
        if event.chosen_by:
            # If the event is new here, it has come only because someone reviewed it.
            event.chosen_by = "score"
        queries.merge(db, event)
        if not event.review:
            # A replica with format 1 sent the text along. Ours, without it, supersedes that.
            outbox.put(db, writer, "reviews", event.id)


def due(db: Connection, too_old: int, limit: int) -> list[tuple[str, str]]:
    """Entries that Redis must drop now, each with its stream."""
    query = "SELECT stream, entry FROM expiring WHERE time <= ? LIMIT ?"
    return list(map(tuple, db.execute(query, (too_old, limit))))


def note_dropped(db: Connection, entries: list[tuple[str, str]]) -> None:
    db.executemany("DELETE FROM expiring WHERE stream = ? AND entry = ?", entries)


def _read(db: Connection, stream: str, entries: Entries) -> Iterator[tuple[str, Event]]:
    """The entries that hold events. The log's position moves past them all."""
    db.execute("REPLACE INTO positions VALUES (?, ?)", (stream, entries[-1][0].decode()))
    for entry, fields in entries:
        try:
            yield entry.decode(), Event.model_validate_json(fields.get(b"event", b""))
        except ValidationError:
            logger.warning("Entry %s of Redis's %s is no event.", entry.decode(), stream)


def _note_latest(db: Connection, entry: str, event: Event) -> bool:
    """Whether this is the event's latest review. All replicas agree on the one that must go."""
    time = queries.stamp(event.reviewed_at) if event.reviewed_at else 0
    known = db.execute("SELECT * FROM latest_reviews WHERE event = ?", (event.id,)).fetchone()
    if known and known["entry"] != entry:
        if (time, _order(entry)) < (known["time"], _order(known["entry"])):
            _expire(db, "reviews", entry, 0)
            return False
        _expire(db, "reviews", known["entry"], 0)
    db.execute("REPLACE INTO latest_reviews VALUES (?, ?, ?)", (event.id, entry, time))
    return True


def _expire(db: Connection, stream: str, entry: str, time: int) -> None:
    """Have the entry dropped once `time` is past retention."""
    db.execute("REPLACE INTO expiring VALUES (?, ?, ?)", (stream, entry, time))


def _order(entry: str) -> tuple[int, ...]:
    """The millisecond at which an entry arrived, and its place within that."""
    return tuple(map(int, entry.split("-")))
