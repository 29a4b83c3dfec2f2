"""Adds, finds and reviews events."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from sqlite3 import Connection, Row
from typing import Any

from checkengine_service.events.schema import Event, EventFilter, EventPage, EventQuery, ReviewBody

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_TIMES = ("time", "reviewed_at")
_JSON = ("messages", "tools", "chat_template_kwargs", "metadata", "sentences")
_COLUMNS = list(Event.model_fields)
_INSERT = f"INSERT INTO events ({', '.join(_COLUMNS)}) VALUES (:{', :'.join(_COLUMNS)})"
_MAX_OF_REPLY = 2000  # a client that chooses its own ids may use one again and again
# SQLite keeps up to a page's worth of a row among its neighbours, and can leave stale copies of
# that part when it moves the row. The rest never moves, and is overwritten when it is deleted.
_PAST_THE_FIRST_PAGE = " " * 4096


def stamp(time: datetime | None = None) -> int:
    """A time, by default now, as the log stores it."""
    return ((time or datetime.now(UTC)) - _EPOCH) // _MICROSECOND


def event_of(row: Row) -> Event:
    values = {name: row[name] for name in _COLUMNS}
    values |= {name: _EPOCH + values[name] * _MICROSECOND for name in _TIMES if values[name]}
    values |= {name: json.loads(values[name]) for name in _JSON if values[name]}
    return Event.model_validate(values)


def add(db: Connection, event: Event) -> None:
    db.execute(_INSERT, _row_of(event))


def merge(db: Connection, event: Event) -> None:
    """Take in an event that may be here already."""
    if not db.execute(f"{_INSERT} ON CONFLICT (id) DO NOTHING", _row_of(event)).rowcount:
        merge_review(db, event)


def merge_review(db: Connection, event: Event) -> None:
    """Take in another replica's review of an event. The later review wins."""
    if event.reviewed_at:
        db.execute(
            """UPDATE events SET review = :review, note = :note, reviewed_at = :reviewed_at
            WHERE id = :id AND :reviewed_at > coalesce(reviewed_at, 0)""",
            _row_of(event),
        )


def review(db: Connection, event_id: str, mark: ReviewBody) -> Event | None:
    """Mark an event's verdict. None if there is no such event, or it has no verdict to mark."""
    keep_note = mark.review is not None and "note" not in mark.model_fields_set
    # A review supersedes the one it saw, even if that came from a replica whose clock is ahead.
    db.execute(
        """UPDATE events SET review = ?, note = CASE WHEN ? THEN note ELSE ? END,
        reviewed_at = max(?, coalesce(reviewed_at, 0) + 1)
        WHERE id = ? AND verdict != 'unscored'""",
        (mark.review, keep_note, mark.note or None, stamp(), event_id),
    )
    row = db.execute(
        "SELECT * FROM events WHERE id = ? AND verdict != 'unscored'", (event_id,)
    ).fetchone()
    return event_of(row) if row else None


def of_reply(db: Connection, reply_id: str, key: str) -> list[Event]:
    """The events that `key` made under a reply's id, in the order of their own numbered ids."""
    rows = db.execute(
        """SELECT * FROM (
            SELECT * FROM events INDEXED BY events_by_reply WHERE reply_id = ? AND key IS ?
            ORDER BY time DESC LIMIT ?
        ) ORDER BY length(id), id""",
        (reply_id, key or None, _MAX_OF_REPLY),
    )
    return [event_of(row) for row in rows]


def page(db: Connection, query: EventQuery) -> EventPage:
    """Paging goes by position, so events that arrive meanwhile shift no page."""
    where, values = _conditions(query)
    order = query.order
    if query.cursor:
        position, _, event_id = query.cursor.partition(":")
        where += f" AND ({order}, id) < (?, ?)"
        values += [int(position) if position.isdigit() else float(position), event_id]
    rows = db.execute(
        f"""SELECT * FROM events INDEXED BY {_narrowest_index(query)}
        WHERE {where} AND {order} IS NOT NULL ORDER BY {order} DESC, id DESC LIMIT ?""",
        [*values, query.limit + 1],
    ).fetchall()
    shown = rows[: query.limit]
    cursor = f"{shown[-1][order]}:{shown[-1]['id']}" if len(rows) > query.limit else None
    return EventPage(events=[event_of(row) for row in shown], next=cursor)


def count(db: Connection, wanted: EventFilter) -> int:
    where, values = _conditions(wanted)
    return int(db.execute(f"SELECT count(*) FROM events WHERE {where}", values).fetchone()[0])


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
        "key = ?": wanted.key,
        "user = ?": wanted.user,
        "probability >= ?": wanted.min_probability,
        "probability <= ?": wanted.max_probability,
        "review = ?": wanted.review if wanted.review in ("right", "wrong") else None,
        "time >= ?": stamp(wanted.since) if wanted.since else None,
        "time <= ?": stamp(wanted.until) if wanted.until else None,
    }
    given = [(test, value) for test, value in tests.items() if value is not None]
    has_pair = "EXISTS (SELECT 1 FROM json_each(metadata) AS m WHERE m.key || '=' || m.value = ?)"
    given += [(has_pair, pair) for pair in wanted.metadata]
    # A partial index serves only a query that repeats its condition.
    reviewed = {None: "TRUE", "none": "review IS NULL"}.get(wanted.review, "review IS NOT NULL")
    chosen = f"chosen_by = '{wanted.chosen_by}'" if wanted.chosen_by else "TRUE"
    where = " AND ".join([reviewed, chosen, *(test for test, _ in given)])
    return where, [value for _, value in given]


def _narrowest_index(wanted: EventQuery) -> str:
    """SQLite cannot know that reviews and flags are rare, and that one model is the rule."""
    serves = {
        "events_by_request": wanted.request_id is not None,
        "events_reviewed": wanted.review not in (None, "none"),
        "events_by_user": wanted.user is not None,
        "events_by_verdict": wanted.verdict not in (None, "clear"),
        "events_by_probability": wanted.order == "probability",
        "events_sampled": wanted.chosen_by == "chance",
        "events_by_key": wanted.key is not None,
        "events_by_probe": wanted.probe is not None,
        "events_by_model": wanted.model is not None,
    }
    return next((index for index in serves if serves[index]), "events_by_time")


def _row_of(event: Event) -> dict[str, Any]:
    row = event.model_dump()
    row |= {name: stamp(row[name]) for name in _TIMES if row[name]}
    row |= {name: json.dumps(row[name]) for name in _JSON if row[name] is not None}
    if row["messages"]:  # the first column that holds anyone's words
        row["messages"] = _PAST_THE_FIRST_PAGE + row["messages"]
    return row
