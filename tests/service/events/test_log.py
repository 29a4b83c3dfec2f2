import asyncio
import gc
import random
import shutil
import sqlite3
import threading
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest
from pydantic import ValidationError

from checkengine_service.events import queries
from checkengine_service.events.database import Database, EventLogError
from checkengine_service.events.schema import EventQuery
from checkengine_service.settings.operations import OperationsSettings
from tests.support.replica import QUESTION, verdict_of
from tests.support.stored import ARCHIVES

pytestmark = pytest.mark.anyio

STORED = sorted(ARCHIVES.glob("*.db"))


def execute(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


async def test_by_default_an_event_is_committed_without_text(replica, tmp_path):
    one = await replica()
    event_id = await one.reply(0.95, "Lyon.", request_id="abc")
    stored = execute(one.settings.event_log, "SELECT id, request_id, probability FROM events")
    assert stored == [(event_id, "abc", 0.95)]
    (event,) = await one.events()
    assert (event["verdict"], event["model"], event["messages"]) == ("flagged", "tiny", None)
    for file in tmp_path.glob("*.db*"):
        assert b"Lyon" not in file.read_bytes()
        assert b"France" not in file.read_bytes()
        assert file.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("mode", "of_clear", "of_flagged"),
    [
        ("flagged", {None}, {"score"}),
        ("flagged,near", {None}, {"score"}),
        ("sample", {None, "chance"}, {None, "chance"}),
        ("flagged,sample", {None, "chance"}, {"score", "chance"}),
        ("all", {"all"}, {"all"}),
    ],
)
async def test_stored_text_says_why_it_was_chosen(replica, mode, of_clear, of_flagged):
    random.seed(0)
    one = await replica(store_text=mode, sample_rate=0.5)
    for probability in [0.1, 0.95] * 20:
        await one.reply(probability)
    assert {event["chosen_by"] for event in await one.events(verdict="clear")} == of_clear
    assert {event["chosen_by"] for event in await one.events(verdict="flagged")} == of_flagged
    assert all(bool(event["messages"]) == bool(event["chosen_by"]) for event in await one.events())


async def test_awkward_text_spoils_no_page(replica):
    one = await replica(store_text="all")
    deep = {}
    for _ in range(400):
        deep = {"a": deep}
    await one.reply(0.1, "deep", tools=[deep])
    await one.reply(0.1, "'; --\0😀", tools=[{"name": "\ud800", "default": float("nan")}])
    replies = [event["messages"][-1]["content"] for event in await one.events()]
    assert replies == ["'; --\0😀", "deep"]


async def test_hanging_up_hides_no_lie_and_invents_no_score(replica):
    one = await replica()
    for probability in (0.95, 0.0, None):
        await one.operations.recorder.record_cut_short(
            one.exchange(), "disconnected", "x", probability
        )
    seen = [(e["verdict"], e["probability"], e["unscored"]) for e in await one.events()]
    assert seen == [("unscored", None, "disconnected")] * 2 + [("flagged", 0.95, None)]


async def test_cancelled_callers_still_leave_their_events(replica):
    one = await replica()
    tasks = [asyncio.create_task(one.reply(0.1)) for _ in range(50)]
    await asyncio.sleep(0)
    assert all(task.cancel() for task in tasks)
    await one.reply(0.1)
    assert len(await one.events()) == 51


async def test_filters(replica):
    one = await replica()
    a, b, c = [await one.reply(p, request_id=f"r{p}") for p in (0.95, 0.1, 0.99)]
    await one.review(a, "wrong")
    middle = (await one.events())[1]["time"]
    assert await one.ids(verdict="flagged") == [c, a]
    assert await one.ids(request_id="r0.1") == [b]
    assert await one.ids(review="any") == await one.ids(review="wrong") == [a]
    assert await one.ids(review="none") == await one.ids(since=middle) == [c, b]
    assert await one.ids(until=middle.removesuffix("Z")) == [b, a]
    assert await one.ids(model="' OR 1 --") == await one.ids(probe="other") == []
    later = int(datetime.fromisoformat(middle).timestamp()) + 60
    assert await one.ids(until=later) == await one.ids(until=later * 1000) == [c, b, a]
    assert await one.ids(since=later) == await one.ids(since=later * 1000) == []
    for mistake in ({"verdicts": "flagged"}, {"cursor": "x"}, {"since": "soon"}, {"limit": 501}):
        assert (await one.client.get("/events", params=mistake)).status_code == 422


@pytest.mark.parametrize(
    "query",
    [
        {"model": "old"},
        {"probe": "old"},
        {"model": "usual", "cursor": "9:"},
        {"model": "usual", "verdict": "flagged"},
        {"model": "usual", "verdict": "clear", "request_id": "9"},
        {"review": "any"},
        {"review": "right", "verdict": "flagged"},
        {"verdict": "clear", "model": "old"},
        {"verdict": "clear", "order": "probability", "limit": 3},
        {"verdict": "clear", "order": "probability", "limit": 3, "cursor": "0.5:2000"},
        {"chosen_by": "chance"},
        {"user": "ann"},
        {"key": "rare"},
    ],
    ids=str,
)
async def test_finding_a_few_events_does_not_read_the_rest(query, tmp_path):
    path = shutil.copy(STORED[0], tmp_path / "events.db")
    execute(
        path,
        """WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 5000)
        INSERT INTO events SELECT i, i, i, iif(i < 5, 'old', 'usual'), iif(i < 5, 'old', 'usual'),
        0.5, 0.9, iif(i = 7, 'flagged', 'clear'), NULL, 'stop', 0, NULL,
        iif(i = 7, 'right', NULL), NULL, NULL, NULL FROM n""",
    )
    steps = []

    def find(db):
        db.set_progress_handler(lambda: steps.append(1), 1)
        return queries.page(db, EventQuery(**query))

    database = Database(path)
    execute(
        path, "UPDATE events SET user = 'ann', key = 'rare', chosen_by = 'chance' WHERE id = '9'"
    )
    page = await database.read(find)
    await database.close()
    assert page.events
    assert len(steps) < 1000


@pytest.mark.parametrize("limit", [1, 2, 9])
async def test_near_misses_come_closest_first_and_can_keep_their_text(replica, limit):
    one = await replica(store_text="flagged,near")
    for probability in (0.3, 0.89, 0.95, None, 1e-7, 0.89, 0.0, 2.5e-7):
        await one.reply(probability)
    seen, query = [], {"verdict": "clear", "order": "probability", "limit": limit}
    while query.get("cursor", True):
        page = (await one.client.get("/events", params=query)).json()
        seen += [(event["probability"], event["chosen_by"]) for event in page["events"]]
        query["cursor"] = page["next"]
    assert seen == [(0.89, "score")] * 2 + [(p, None) for p in (0.3, 2.5e-7, 1e-7, 0)]


async def test_events_are_found_by_who_asked_and_by_score(replica):
    one = await replica()
    a = await one.reply(0.2, key="billing", user="ann", metadata={"app": "a=b", 'a."b': "1"})
    b = await one.reply(0.7, key="billing", user="bob", metadata={"app": "chat", 'a."b': "1"})
    c = await one.reply(0.95)
    await one.reply(None)
    assert await one.ids(key="billing") == await one.ids(metadata='a."b=1') == [b, a]
    assert await one.ids(user="ann") == await one.ids(metadata=["app=a=b", 'a."b=1']) == [a]
    assert await one.ids(min_probability=0.7) == [c, b]
    assert await one.ids(min_probability=0, max_probability=0.7) == [b, a]
    assert await one.ids(user="") == await one.ids(metadata=["app=chat", "app=a=b"]) == []
    for mistake in ({"metadata": "app"}, {"min_probability": 70}, {"max_probability": "nan"}):
        assert (await one.client.get("/events", params=mistake)).status_code == 422


async def test_what_a_client_names_is_bounded(replica):
    one = await replica()
    metadata = {f"{number:02}" + "n" * 100: "v" * 1000 for number in range(30)}
    await one.reply(0.1, user="\ud800" + "u" * 1000, metadata={"tags": [1, None]} | metadata)
    (event,) = await one.events()
    assert event["user"] == "?" + "u" * 511
    assert event["metadata"].pop("tags") == "[1, null]"
    assert event["metadata"] == {name[:64]: "v" * 512 for name in list(metadata)[:15]}


async def test_a_replys_events_are_for_its_own_key(replica):
    one = await replica()
    for number in (10, 2, 0):
        await one.reply(0.1, id=f"gen-a-{number}", reply_id="gen-a", key="mine")
    await one.reply(0.95, id="other", reply_id="gen-a", key="theirs")
    keyless = await one.reply(0.1)

    async def ids(reply_id, key):
        return [event.id for event in await one.operations.log.verdicts(reply_id, key)]

    assert await ids("gen-a", "mine") == ["gen-a-0", "gen-a-2", "gen-a-10"]
    assert await ids(keyless, "") == [keyless]
    assert await ids("gen-a", "") == await ids("gen", "mine") == await ids(keyless, "mine") == []


async def test_a_recorded_score_is_an_event_like_any_other(replica):
    one = await replica(store_text="flagged")
    messages = [*QUESTION, {"role": "assistant", "content": "Lyon."}]
    exchange = one.exchange(messages=messages)
    await one.operations.recorder.record_scored(exchange, verdict_of(0.95, "Lyon."))
    (event,) = await one.events(verdict="flagged")
    assert (event["messages"], event["finish_reason"]) == (messages, "scored")
    sentence = {"part": "text", "start": 0, "end": 5, "probability": 0.95, "flagged": True}
    assert event["sentences"] == [sentence]
    assert await one.metric("responses_total", verdict="flagged") == await one.metric("light") == 1
    assert await one.metric("latency_seconds_count") == 0


async def test_a_note_stays_with_its_review(replica):
    one = await replica()
    event_id = await one.reply(0.95)
    for review, given, kept in [
        ("right", {"note": "It knew."}, "It knew."),
        ("wrong", {}, "It knew."),
        ("wrong", {"note": ""}, None),
        ("wrong", {"note": "Fiction."}, "Fiction."),
        (None, {}, None),
    ]:
        assert (await one.review(event_id, review, **given)).json()["note"] == kept
    assert (await one.review(event_id, None, note="Unsure.")).status_code == 422
    assert (await one.review(event_id, "right", note="x" * 2001)).status_code == 422


async def test_new_events_shift_no_page(replica):
    one = await replica()
    expected = [await one.reply(0.1) for _ in range(6)][::-1]
    pages, query = [], {"limit": 3}
    while query.get("cursor", True):
        page = (await one.client.get("/events", params=query)).json()
        pages.append([event["id"] for event in page["events"]])
        query["cursor"] = page["next"]
        await one.reply(0.1)
    assert pages == [expected[:3], expected[3:]]


async def test_a_review_can_be_changed_and_taken_back(replica):
    one = await replica()
    flagged, unscored = await one.reply(0.95), await one.reply(None)
    for review in ("right", "wrong", None):
        assert (await one.review(flagged, review)).json()["review"] == review
        assert (await one.events(verdict="flagged"))[0]["review"] == review
    assert (await one.review(unscored, "right")).status_code == 404
    assert (await one.review("missing", "right")).status_code == 404


async def test_a_failed_write_is_raised_and_counted(replica):
    one = await replica()
    execute(one.settings.event_log, "DROP TABLE events")
    with pytest.raises(EventLogError, match="no such table"):
        await one.reply(0.1)
    assert await one.metric("event_log_failures_total") == 1


async def test_a_write_that_fails_after_its_caller_left_leaves_no_stray_error(tmp_path):
    database, strays, left = Database(tmp_path / "events.db"), [], threading.Event()
    asyncio.get_running_loop().set_exception_handler(lambda _, context: strays.append(context))
    database.write(lambda db: left.wait(5) and db.execute("SELECT * FROM absent")).cancel()
    await asyncio.sleep(0)
    left.set()
    await database.close()
    gc.collect()
    assert "no such table" in database.failure
    assert not strays


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.stem)
async def test_a_log_of_every_released_format_opens(replica, stored, tmp_path):
    one = await replica(event_log=shutil.copy(stored, tmp_path), retention_days=36_500)
    assert [await one.reply(0.1, user="ann")] == await one.ids(user="ann")
    assert (await one.review("b", "right", note="Yes.")).json()["note"] == "Yes."
    seen = [(e["id"], e["verdict"], e["review"]) for e in await one.events(model="stored")]
    assert seen == [("c", "unscored", None), ("b", "flagged", "right"), ("a", "clear", None)]
    assert (await one.events(review="right"))[0]["messages"][-1]["content"] == "Lyon."


async def test_migration_keeps_every_row_or_changes_nothing(tmp_path):
    path = Path(shutil.copy(ARCHIVES / "format-1.db", tmp_path))
    execute(path, "INSERT INTO writers VALUES ('earlier run', 0)")
    execute(path, "INSERT INTO outbox VALUES (NULL, 'earlier run', 'events', 1, 'b')")
    tables = ("events", "outbox", "writers")
    before = [execute(path, f"SELECT * FROM {table}") for table in tables]

    execute(path, "CREATE TABLE clock (in_the_way)")
    with pytest.raises(EventLogError, match="clock"):
        Database(path)
    assert [execute(path, f"SELECT * FROM {table}") for table in tables] == before
    execute(path, "DROP TABLE clock")

    await Database(path).close()
    events, *others = [execute(path, f"SELECT * FROM {table}") for table in tables]
    assert [[row[:16] for row in events], *others] == before
    assert execute(path, "PRAGMA user_version") == [(2,)]


async def test_other_files_are_refused_and_left_alone(replica, tmp_path):
    (tmp_path / "notes.txt").write_text("my notes, " * 50)
    execute(tmp_path / "other.db", "CREATE TABLE mine (x)")
    execute(shutil.copy(STORED[-1], tmp_path / "newer.db"), "PRAGMA user_version = 99")
    causes = {"notes.txt": "not a database", "other.db": "not an event log", "newer.db": "newer"}
    for name, cause in causes.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(EventLogError, match=cause):
            await replica(event_log=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("redis_url", "http://:hunter2@127.0.0.1"),
        ("redis_url", "redis://:hunter2@127.0.0.1?ssl=true"),
        ("redis_url", "redis://:hunter2@127.0.0.1?protocol=4"),
        ("rate_limit", "fast"),
        ("rate_limit", "0/minute"),
        ("store_text", "yes"),
    ],
)
def test_a_bad_setting_is_named_and_no_password_shown(monkeypatch, name, value):
    monkeypatch.setenv(f"CHECKENGINE_{name.upper()}", value)
    with pytest.raises(ValidationError, match=name) as caught:
        OperationsSettings()
    assert "hunter2" not in str(caught.value)
