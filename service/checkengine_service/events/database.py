"""The event log's SQLite file: its format, and access to it that never blocks the event loop."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from checkengine_probes.system.errors import CheckEngineError

P = ParamSpec("P")
T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"chke")
FORMAT_VERSION = 1

# Times are microseconds since 1970. `outbox` lists what this log owes to Redis, and `writers` how
# far Redis has come in it; `positions` is how far this log has read each of Redis's streams.
_SCHEMA = """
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
# Logs of the same format may lack these. An index changes nothing that another release reads.
_LATER_INDEXES = (
    "CREATE INDEX IF NOT EXISTS events_by_model ON events (model, time)",
    "CREATE INDEX IF NOT EXISTS events_by_probe ON events (probe, time)",
)


class EventLogError(CheckEngineError):
    """The log cannot be read or written."""


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """A connection of its own to an existing log. It holds up no writer."""
    with _explained(path), closing(_connect(path)) as db:
        _check_format(db, path)
        yield db


class Database:
    """Runs functions of a connection: writes in order on one thread, and reads beside them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.touch(mode=0o600)  # it may come to hold users' text
            self._db = _connect(path)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise
        except (sqlite3.Error, OSError) as error:
            raise EventLogError(
                f"Cannot use the event log {path}: {error}. Name another with --event-log."
            ) from error
        self._thread = ThreadPoolExecutor(1, "event-log")

    def write(
        self, work: Callable[Concatenate[sqlite3.Connection, P], T], *a: P.args, **k: P.kwargs
    ) -> asyncio.Future[T]:
        """Run `work` as one transaction, even if whoever awaits it is cancelled."""

        def transact() -> T:
            with _explained(self._path), self._db:
                self._db.execute("BEGIN IMMEDIATE")
                return work(self._db, *a, **k)

        return asyncio.shield(asyncio.wrap_future(self._thread.submit(transact)))

    async def read(
        self, work: Callable[Concatenate[sqlite3.Connection, P], T], *a: P.args, **k: P.kwargs
    ) -> T:
        def look() -> T:
            with reading(self._path) as db:
                return work(db, *a, **k)

        return await asyncio.to_thread(look)

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
        self._db.close()

    def _prepare(self) -> None:
        db = self._db
        with db:
            db.execute("BEGIN IMMEDIATE")  # two replicas may open a new file together
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                for statement in _SCHEMA.split(";"):
                    db.execute(statement)
                db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            _check_format(db, self._path)
            for statement in _LATER_INDEXES:
                db.execute(statement)
        # A commit then outlives the process without waiting for the disk.
        for pragma in ("journal_mode = WAL", "synchronous = NORMAL"):
            db.execute(f"PRAGMA {pragma}")
        db.execute("PRAGMA foreign_keys = ON")
        db.execute("PRAGMA secure_delete = ON")  # expired text is overwritten


def _connect(path: Path) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode=rw"
    db = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
    db.row_factory = sqlite3.Row
    return db


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise EventLogError(f"{path} is not an event log. Name another in CHECKENGINE_EVENT_LOG.")
    if (version := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
        raise EventLogError(
            f"The event log {path} has format {version}, newer than this release's "
            f"{FORMAT_VERSION}. Upgrade checkengine, or name another in CHECKENGINE_EVENT_LOG."
        )


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:  # an OSError may be of another file, such as an export
        raise EventLogError(f"Cannot use the event log {path}: {error}") from error
