"""Adds, finds and reviews events."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from sqlite3 import Connection, Row
from typing import Any

from checkengine_service.events.schema import Event, EventFilter, EventPage, EventQuery, Review

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_TIMES, _TEXTS = ("time", "reviewed_at"), ("messages", "tools")
_COLUMNS = list(Event.model_fields)
_INSERT = f"INSERT INTO events ({', '.join(_COLUMNS)}) VALUES (:{', :'.join(_COLUMNS)})"


def stamp(time: datetime | None = None) -> int:
    """A time, by default now, as the log stores it."""
    return ((time or datetime.now(UTC)) - _EPOCH) // _MICROSECOND


def event_of(row: Row) -> Event:
    values = {name: row[name] for name in _COLUMNS}
    values |= {name: _EPOCH + values[name] * _MICROSECOND for name in _TIMES if values[name]}
    values |= {name: json.loads(values[name]) for name in _TEXTS if values[name]}
    return Event.model_validate(values)


def add(db: Connection, event: Event) -> None:
    db.execute(_INSERT, _row_of(event))


def merge(db: Connection, event: Event) -> None:
    """Take in an event that may be here already. The later review wins."""
    db.execute(
        f"""{_INSERT} ON CONFLICT (id) DO UPDATE
        SET review = excluded.review, reviewed_at = excluded.reviewed_at
        WHERE excluded.reviewed_at > coalesce(reviewed_at, 0)""",
        _row_of(event),
    )


def review(db: Connection, event_id: str, mark: Review | None) -> Event | None:
    """Mark an event's verdict. None if there is no such event, or it has no verdict to mark."""
    # A review supersedes the one it saw, even if that came from a replica whose clock is ahead.
    db.execute(
        """UPDATE events SET review = ?, reviewed_at = max(?, coalesce(reviewed_at, 0) + 1)
        WHERE id = ? AND verdict != 'unscored'""",
        (mark, stamp(), event_id),
    )
    row = db.execute(
        "SELECT * FROM events WHERE id = ? AND verdict != 'unscored'", (event_id,)
    ).fetchone()
    return event_of(row) if row else None


def page(db: Connection, query: EventQuery) -> EventPage:
    """Paging goes by position, so events that arrive meanwhile shift no page."""
    where, values = _conditions(query)
    if query.cursor:
        time, _, event_id = query.cursor.partition(":")
        where, values = f"{where} AND (time, id) < (?, ?)", [*values, int(time), event_id]
    rows = db.execute(
        f"""SELECT * FROM events INDEXED BY {_narrowest_index(query)}
        WHERE {where} ORDER BY time DESC, id DESC LIMIT ?""",
        [*values, query.limit + 1],
    ).fetchall()
    shown = rows[: query.limit]
    cursor = f"{shown[-1]['time']}:{shown[-1]['id']}" if len(rows) > query.limit else None
    return EventPage(events=[event_of(row) for row in shown], next=cursor)


def with_text(db: Connection, wanted: EventFilter) -> Iterator[Event]:
    """The matching events whose text is stored, oldest first."""
    where, values = _conditions(wanted)
    query = f"SELECT * FROM events WHERE {where} AND chosen_by IS NOT NULL ORDER BY time, id"
    return map(event_of, db.execute(query, values))


def _conditions(wanted: EventFilter) -> tuple[str, list[Any]]:
    tests = {
        "verdict = ?": wanted.verdict,
        "model = ?": wanted.model,
        "probe = ?": wanted.probe,
        "request_id = ?": wanted.request_id,
        "review = ?": wanted.review if wanted.review in ("right", "wrong") else None,
        "time >= ?": stamp(wanted.since) if wanted.since else None,
        "time <= ?": stamp(wanted.until) if wanted.until else None,
    }
    given = {test: value for test, value in tests.items() if value is not None}
    # A partial index serves only a query that repeats its condition.
    reviewed = {None: "TRUE", "none": "review IS NULL"}.get(wanted.review, "review IS NOT NULL")
    return " AND ".join([reviewed, *given]), list(given.values())


def _narrowest_index(wanted: EventFilter) -> str:
    """SQLite cannot know that reviews and flags are rare, and that one model is the rule."""
    serves = {
        "events_by_request": wanted.request_id is not None,
        "events_reviewed": wanted.review not in (None, "none"),
        "events_by_verdict": wanted.verdict not in (None, "clear"),
        "events_by_probe": wanted.probe is not None,
        "events_by_model": wanted.model is not None,
    }
    return next((index for index in serves if serves[index]), "events_by_time")


def _row_of(event: Event) -> dict[str, Any]:
    row = dict(event)
    row |= {name: stamp(row[name]) for name in _TIMES if row[name]}
    return row | {name: json.dumps(row[name]) for name in _TEXTS if row[name] is not None}
