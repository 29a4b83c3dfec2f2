"""The tables of the event log, as the steps that lead from each format to the next."""

from pathlib import Path
from sqlite3 import Connection

from checkengine_probes.system.errors import CheckEngineError

APPLICATION_ID = int.from_bytes(b"chke")

# Times are microseconds since 1970. `outbox` lists what this log owes to Redis, and `writers` how
# far Redis has come in it; `positions` is how far this log has read each of Redis's streams.
_FORMAT_1 = """
CREATE TABLE events (
    id TEXT PRIMARY KEY, request_id TEXT NOT NULL, time INTEGER NOT NULL,
    model TEXT NOT NULL, probe TEXT NOT NULL, probability REAL, threshold REAL NOT NULL,
    verdict TEXT NOT NULL, unscored TEXT, finish_reason TEXT NOT NULL, blocked INTEGER NOT NULL,
    chosen_by TEXT, review TEXT, reviewed_at INTEGER, messages TEXT, tools TEXT
);
CREATE INDEX events_by_time ON events (time, id);
CREATE INDEX events_by_verdict ON events (verdict, time, id);
CREATE INDEX events_by_request ON events (request_id);
CREATE INDEX events_reviewed ON events (time) WHERE review IS NOT NULL;
CREATE TABLE writers (id TEXT PRIMARY KEY, forwarded INTEGER NOT NULL);
CREATE TABLE outbox (
    number INTEGER PRIMARY KEY AUTOINCREMENT, writer TEXT NOT NULL, stream TEXT NOT NULL,
    time INTEGER NOT NULL, event TEXT NOT NULL REFERENCES events ON DELETE CASCADE
);
CREATE INDEX outbox_by_writer ON outbox (writer, number);
CREATE INDEX outbox_by_event ON outbox (event);
CREATE TABLE positions (stream TEXT PRIMARY KEY, entry TEXT NOT NULL)
"""
# Some logs of format 1 have the first two indexes already. `latest_reviews` and `expiring` say
# which of Redis's entries must go, and the streams are read again to fill them.
_FORMAT_2 = """
CREATE INDEX IF NOT EXISTS events_by_model ON events (model, time);
CREATE INDEX IF NOT EXISTS events_by_probe ON events (probe, time);
ALTER TABLE events ADD reply_id TEXT;
ALTER TABLE events ADD key TEXT;
ALTER TABLE events ADD user TEXT;
ALTER TABLE events ADD metadata TEXT;
ALTER TABLE events ADD note TEXT;
ALTER TABLE events ADD reasoning_probability REAL;
ALTER TABLE events ADD sentences TEXT;
ALTER TABLE events ADD chat_template_kwargs TEXT;
CREATE INDEX events_by_reply ON events (reply_id, time);
CREATE INDEX events_by_key ON events (key, time) WHERE key IS NOT NULL;
CREATE INDEX events_by_user ON events (user, time) WHERE user IS NOT NULL;
CREATE INDEX events_by_probability ON events (probability, id);
CREATE INDEX events_sampled ON events (time, id) WHERE chosen_by = 'chance';
CREATE TABLE latest_reviews (event TEXT PRIMARY KEY, entry TEXT NOT NULL, time INTEGER NOT NULL);
CREATE TABLE expiring (
    stream TEXT NOT NULL, entry TEXT NOT NULL, time INTEGER NOT NULL, PRIMARY KEY (stream, entry)
);
CREATE INDEX expiring_by_time ON expiring (time);
CREATE TABLE clock (seen INTEGER NOT NULL, doubted INTEGER NOT NULL, until INTEGER NOT NULL);
CREATE TABLE ballast (bytes BLOB);
DELETE FROM positions
"""
_STEPS = (_FORMAT_1, _FORMAT_2)
FORMAT_VERSION = len(_STEPS)


class EventLogError(CheckEngineError):
    """The log cannot be read or written."""


def migrate(db: Connection, path: Path) -> None:
    """Bring an empty file or an older log to the current format, in the caller's transaction."""
    if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    for version in range(format_of(db, path), FORMAT_VERSION):
        for statement in _STEPS[version].split(";"):
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {version + 1}")


def format_of(db: Connection, path: Path) -> int:
    """Raises unless the file is a log that this release can read."""
    if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise EventLogError(f"{path} is not an event log. Name another in CHECKENGINE_EVENT_LOG.")
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise EventLogError(
            f"The event log {path} has format {version}, newer than this release's "
            f"{FORMAT_VERSION}. Upgrade checkengine, or name another in CHECKENGINE_EVENT_LOG."
        )
    return version
