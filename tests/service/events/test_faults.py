"""The log on a bad day: a full disk, a held lock, a wrong clock, a file with the wrong mode."""

import asyncio
import os
import resource
import shutil
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from checkengine_service.events import database, queries
from checkengine_service.events.export import export
from checkengine_service.events.formats import EventLogError
from checkengine_service.events.schema import EventFilter
from tests.support.replica import until
from tests.support.stored import ARCHIVES

pytestmark = pytest.mark.anyio


@contextmanager
def no_room_beyond(num_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def unprivileged():
    """Root may write to a read-only file."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.fixture
def set_clock(monkeypatch):
    """Puts the log's wall clock so many days ahead."""

    def set_ahead(days):
        class Shifted(datetime):
            @classmethod
            def now(cls, tz=None):
                return datetime.now(tz) + timedelta(days)

        monkeypatch.setattr(queries, "datetime", Shifted)

    return set_ahead


@pytest.fixture
def wait_days(monkeypatch):
    """Lets so many days have passed since the test began, by the clock that cannot be set."""
    return lambda days: monkeypatch.setattr(
        "checkengine_service.events.clock.uptime", lambda: round(days * 86_400e6)
    )


async def recovered(one):
    async def works():
        return one.operations.failure is None

    await until(works)


async def test_a_full_disk_is_a_failure_until_there_is_room(replica):
    one = await replica(store_text="all")
    await one.operations.log.prune()
    assert one.operations.failure is None
    with no_room_beyond(200_000):
        with pytest.raises(EventLogError):
            await one.reply(0.1, "Long. " * 40_000)
        await asyncio.sleep(1.2)  # for a trial write, which must not pass for being small
        assert "cannot be written" in one.operations.failure
        assert await one.metric("event_log_up") == 0
    await recovered(one)
    assert [await one.reply(0.1)] == await one.ids()


async def test_replies_behind_a_held_lock_share_one_wait(replica, monkeypatch):
    monkeypatch.setattr(database, "LOCK_SECONDS", 0.5)
    one = await replica()
    await one.operations.log.prune()
    with closing(sqlite3.connect(one.settings.event_log)) as other:
        other.execute("BEGIN IMMEDIATE")
        replies = [asyncio.create_task(one.reply(0.1)) for _ in range(100)]
        # One wait each would come to 50 seconds.
        failed, waiting = await asyncio.wait(replies, timeout=20)
        assert not waiting
        assert all("locked" in str(reply.exception()) for reply in failed)
        assert "locked" in one.operations.failure
        assert await one.events() == []
    await recovered(one)
    assert [await one.reply(0.1)] == await one.ids()


async def test_events_age_by_the_time_that_passes_when_the_clock_jumps(
    replica, redis_server, set_clock, wait_days
):
    wait_days(0)
    one = await replica(redis_url=redis_server.url)
    event_id = await one.reply(0.1)
    await one.until("event_backlog", 0)
    for days, error, kept in [(0, 40, True), (2, 80, True), (29, 80, True), (30.1, 80, False)]:
        wait_days(days)
        set_clock(days + error)
        await one.operations.log.prune()
        assert await one.ids() == ([event_id] if kept else [])
    await one.operations.close()
    assert redis_server.ids() == [event_id], "by Redis's own clock it is new"


async def test_a_clock_that_is_put_right_again_keeps_nothing_longer(replica, set_clock, wait_days):
    wait_days(0)
    one = await replica()
    event_id = await one.reply(0.1)
    for days, error, kept in [(10, 0, True), (11, 40, True), (12, 0, True), (30.1, 0, False)]:
        wait_days(days)
        set_clock(days + error)
        await one.operations.log.prune()
        assert await one.ids() == ([event_id] if kept else [])


async def test_a_long_gap_between_runs_is_believed_a_day_later(replica, set_clock, tmp_path):
    one = await replica(event_log=tmp_path / "events.db")
    event_id = await one.reply(0.1)
    for days, kept in [(40, True), (40.6, True), (41.1, False)]:
        await one.operations.close()
        set_clock(days)
        one = await replica(event_log=tmp_path / "events.db")
        await one.operations.log.prune()
        assert await one.ids() == ([event_id] if kept else [])


async def test_a_log_made_beforehand_becomes_private(replica, tmp_path):
    (tmp_path / "events.db").touch()
    (tmp_path / "events.db").chmod(0o644)
    one = await replica(event_log=tmp_path / "events.db")
    await one.reply(0.1)
    files = list(tmp_path.glob("events.db*"))
    assert [file.stat().st_mode & 0o777 for file in files] == [0o600] * 3

    for file in files:
        file.chmod(0o664)
    await replica(event_log=tmp_path / "events.db")
    assert [file.stat().st_mode & 0o777 for file in files] == [0o600] * 3


def export_read_only_copy(source, suffixes):
    with tempfile.TemporaryDirectory() as name:
        backup, out = Path(name, "backup"), Path(name, "out.jsonl")
        backup.mkdir()
        for suffix in suffixes:
            Path(shutil.copy(f"{source}{suffix}", backup / f"events.db{suffix}")).chmod(0o444)
        backup.chmod(0o555)
        Path(name).chmod(0o777)
        before = {file: file.read_bytes() for file in backup.iterdir()}
        with unprivileged():
            export(backup / "events.db", out, EventFilter(), unbiased=False)
        assert {file: file.read_bytes() for file in backup.iterdir()} == before
        return out.read_text()


@pytest.mark.parametrize("suffixes", [[""], ["", "-wal"], ["", "-wal", "-shm"], None], ids=str)
async def test_a_read_only_log_is_exported_and_left_as_it_was(replica, suffixes):
    """`suffixes` are the files that a backup took. Without any it is a released log."""
    one = await replica(store_text="all")
    await one.operations.log.prune()
    await one.reply(0.95, "Lyon.")
    if suffixes == [""]:
        await one.operations.close()
    source = one.settings.event_log if suffixes else ARCHIVES / "format-1.db"
    assert "Lyon." in export_read_only_copy(source, suffixes or [""])
