"""Access to the event log's SQLite file that never blocks the event loop."""

import asyncio
import os
import sqlite3
import stat
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Concatenate

from checkengine_service.events.formats import EventLogError as EventLogError
from checkengine_service.events.formats import format_of, migrate
from checkengine_service.events.schema import Event

LOCK_SECONDS = 5.0  # how long a write may wait, for the writes before it and for the lock together
_CHECKPOINT_SECONDS, _CHECKPOINT_TRIES = 0.25, 5  # replies wait behind each try
_BALLAST_BYTES = 256 * 1024


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """The events of a log of any format, which may be read-only or in use. It changes nothing."""
    with _explained(path), closing(_connect_to_read(path)) as db:
        format_of(db, path)
        stored = {row["name"] for row in db.execute("PRAGMA table_info(events)")}
        columns = [name if name in stored else f"NULL AS {name}" for name in Event.model_fields]
        db.execute("PRAGMA temp_store = MEMORY")
        db.execute(f"CREATE TEMP VIEW events AS SELECT {', '.join(columns)} FROM main.events")
        yield db


class Database:
    """Runs functions of a connection: writes in order on one thread, and reads beside them."""

    def __init__(self, path: Path) -> None:
        self.failure: str | None = None  # from a failed write until `recover` succeeds
        self._path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.touch(mode=0o600)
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
        self._writer = ThreadPoolExecutor(1, "event-log")
        # Not the loop's own pool, which long prompts can fill.
        self._readers = ThreadPoolExecutor(8, "event-log-reader")

    def write[**P, T](
        self, work: Callable[Concatenate[sqlite3.Connection, P], T], *a: P.args, **k: P.kwargs
    ) -> asyncio.Future[T]:
        """Run `work` as one transaction, even if whoever awaits it is cancelled."""
        deadline = time.monotonic() + LOCK_SECONDS

        def transact() -> T:
            with _explained(self._path):
                try:
                    self._wait_at_most(deadline - time.monotonic())
                    with self._db:
                        self._db.execute("BEGIN IMMEDIATE")
                        return work(self._db, *a, **k)
                except sqlite3.IntegrityError:  # the row's fault, and not the log's
                    raise
                except sqlite3.Error as error:
                    self.failure = f"the event log cannot be written: {error}"
                    raise

        def report() -> None:
            try:
                outcome.set_result(transact())
            except BaseException as error:
                outcome.set_exception(error)

        # Unlike `asyncio.shield`, this logs no error whose caller has left: `failure` has it.
        outcome = Future[T]()
        outcome.set_running_or_notify_cancel()  # so that it cannot be cancelled
        self._writer.submit(report)
        return asyncio.wrap_future(outcome)

    async def read[**P, T](
        self, work: Callable[Concatenate[sqlite3.Connection, P], T], *a: P.args, **k: P.kwargs
    ) -> T:
        def look() -> T:
            with _explained(self._path), closing(_connect(self._path)) as db:
                return work(db, *a, **k)

        return await asyncio.wrap_future(self._readers.submit(look))

    async def recover(self) -> None:
        """Clear `failure` if the log takes writes again. A replica that is not ready gets none."""
        if self.failure:
            with suppress(EventLogError):
                await self.write(_try_writing)
                self.failure = None

    async def erase_deleted(self) -> None:
        """Overwrite deleted rows in the file itself, and empty the write-ahead log of them.

        It outwaits short reads and another replica's checkpoint, but gives way to a long export.
        """

        def checkpoint() -> bool:
            with _explained(self._path):
                self._wait_at_most(_CHECKPOINT_SECONDS)
                return not self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()["busy"]

        for _ in range(_CHECKPOINT_TRIES):
            if await asyncio.wrap_future(self._writer.submit(checkpoint)):
                return
            await asyncio.sleep(1)

    async def close(self) -> None:
        await asyncio.to_thread(self._writer.shutdown)
        self._db.close()

    def _prepare(self) -> None:
        db = self._db
        db.execute("PRAGMA secure_delete = ON")
        with db:
            db.execute("BEGIN IMMEDIATE")  # two replicas may open a file together
            migrate(db, self._path)
        for file in _files(self._path):
            with suppress(FileNotFoundError):
                _make_private(file)
        # A commit then outlives the process without waiting for the disk.
        for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON"):
            db.execute(f"PRAGMA {pragma}")

    def _wait_at_most(self, seconds: float) -> None:
        self._db.execute(f"PRAGMA busy_timeout = {max(0, round(1000 * seconds))}")


def _connect(path: Path, mode: str = "mode=rw") -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?{mode}"
    db = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
    db.row_factory = sqlite3.Row
    return db


def _connect_to_read(path: Path) -> sqlite3.Connection:
    """SQLite wants to create whichever of its two helper files is missing, even to read."""
    _, wal, index = _files(path)
    writable = all(os.access(each, os.W_OK, effective_ids=True) for each in (path, wal.parent))
    if writable or index.exists():
        return _connect(path)
    if not wal.exists():
        return _connect(path, "immutable=1")
    db = _connect(path, "mode=ro&vfs=unix-none")
    db.execute("PRAGMA locking_mode = EXCLUSIVE")  # the index is then built in memory
    return db


def _files(path: Path) -> list[Path]:
    """The log, its write-ahead log and that one's index."""
    return [Path(f"{path.resolve()}{suffix}") for suffix in ("", "-wal", "-shm")]


def _make_private(file: Path) -> None:
    """Leave access to the owner alone. Another's file may be open to its group, and no further."""
    status = file.stat()
    if status.st_uid == os.geteuid() or status.st_mode & stat.S_IRWXO:
        file.chmod(0o600)


def _try_writing(db: sqlite3.Connection) -> None:
    """Write as much as a long chat takes: a full disk may still have room for a few bytes."""
    db.execute("SELECT 1 FROM events LIMIT 1").fetchall()
    db.execute("INSERT INTO ballast VALUES (zeroblob(?))", (_BALLAST_BYTES,))
    db.execute("DELETE FROM ballast")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:  # an OSError may be of another file, such as an export
        raise EventLogError(f"Cannot use the event log {path}: {error}") from error
