"""What has expired is gone: from the list, from the file's bytes and from Redis."""

import asyncio
import json
import random
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from checkengine_service.events import queries
from checkengine_service.events.clock import Clock
from checkengine_service.events.database import Database
from checkengine_service.events.retention import prune
from checkengine_service.events.schema import EventQuery, ReviewBody
from checkengine_service.settings.operations import OperationsSettings
from tests.support.replica import until

pytestmark = pytest.mark.anyio

AT_ONCE = 1e-11  # days


async def expire(one, **bounds):
    """Prune a replica's log by other bounds than its own."""
    database = Database(one.settings.event_log)
    settings = OperationsSettings(**dict(one.settings) | bounds)
    await prune(database, settings, Clock(settings.retention_days))
    await database.close()


def on_disk(one):
    log = one.settings.event_log
    return b"".join(file.read_bytes() for file in log.parent.glob(f"{log.name}*"))


def released(event_id, days_ago=0, **fields):
    """A stream's entry as a replica with format 1 of the log wrote it."""
    time = (datetime.now(UTC) - timedelta(days_ago)).isoformat()
    event = {"id": event_id, "request_id": "r", "time": time, "model": "old", "probe": "p"}
    event |= {"probability": 0.95, "threshold": 0.9, "verdict": "flagged", "unscored": None}
    event |= {"finish_reason": "stop", "blocked": False, "tools": None, "chosen_by": "all"}
    event["messages"] = [{"role": "assistant", "content": f"Secret of {event_id}."}]
    return {"event": json.dumps(event | {"review": None, "reviewed_at": None} | fields)}


async def reviews_become(redis_server, expected):
    async def as_expected():
        return [(e["id"], e["review"]) for e in redis_server.events("reviews")] == expected

    await until(as_expected)


async def test_reviews_are_spared_but_are_no_longer_a_fair_sample(replica):
    one = await replica(store_text="all")
    ids = [await one.reply(0.95) for _ in range(6)]
    await one.review(ids[0], "right")
    await one.review(ids[5], "right")
    await expire(one, retention_events=2)
    kept = [(event["id"], event["chosen_by"]) for event in await one.events()]
    assert kept == [(ids[5], "all"), (ids[4], "all"), (ids[0], "score")]
    await expire(one, retention_days=AT_ONCE)
    assert await one.ids() == [ids[5], ids[0]]


async def test_deleted_text_leaves_the_files_while_the_service_runs(replica):
    one = await replica(store_text="all")
    await one.reply(0.1, "A secret. " * 2000, user="secret-user")
    kept = await one.reply(0.95, "Kept.")
    await one.review(kept, "right", note="A secret note.")
    await one.review(kept, "right", note="A plain one.")
    with closing(sqlite3.connect(one.settings.event_log)) as reader:
        reader.execute("BEGIN").execute("SELECT * FROM events").fetchall()
        asyncio.get_running_loop().call_later(0.6, reader.rollback)
        await expire(one, retention_days=AT_ONCE)
    assert b"secret" not in on_disk(one)
    assert b"Kept." in on_disk(one)


async def test_no_copy_stays_of_text_that_sqlite_has_moved_between_pages(replica):
    one = await replica(store_text="all")
    await one.reply(0.1)
    [sample] = (await one.operations.log.page(EventQuery())).events
    draw = random.Random(1)  # few orders of rows leave a stray copy, and this is one

    def fill(db):
        kept = {str(number): draw.random() < 0.3 for number in range(2000)}
        for event_id, stays in kept.items():
            text = ("Kept. " if stays else "secret") * draw.randrange(1, 150)
            fields = {"id": event_id, "messages": [{"role": "assistant", "content": text}]}
            queries.add(db, sample.model_copy(update=fields))
        for event_id in filter(kept.get, kept):
            queries.review(db, event_id, ReviewBody(review="right", note="n" * draw.randrange(300)))

    database = Database(one.settings.event_log)
    await database.write(fill)
    await database.close()
    await expire(one, retention_days=AT_ONCE)
    assert (on_disk(one).count(b"secret"), b"Kept." in on_disk(one)) == (0, True)


async def test_a_surplus_waits_until_redis_has_it(replica, redis_server):
    redis_server.kill()
    one = await replica(redis_url=redis_server.url)
    ids = [await one.reply(0.1) for _ in range(5)]
    await expire(one, retention_events=1, redis_max_events=1)
    assert len(await one.events()) == 5
    redis_server.start()
    await one.operations.close()
    assert redis_server.ids() == ids
    await expire(one, retention_events=1)
    assert await one.ids() == ids[-1:]


@pytest.mark.parametrize(
    "bounds",
    [{"retention_days": AT_ONCE}, {"retention_events": 1, "redis_url": None}],
    ids=["too old", "too many, and Redis was given up"],
)
async def test_waiting_for_redis_keeps_no_text_past_its_time(replica, redis_server, bounds):
    redis_server.kill()
    one = await replica(redis_url=redis_server.url, store_text="all")
    await one.reply(0.1, "A secret.")
    await one.reply(0.1)
    await expire(one, **bounds)
    assert b"secret" not in on_disk(one)


async def test_a_full_redis_recovers_as_its_entries_expire(replica, redis_server):
    client = redis_server.client
    limit = client.info("memory")["used_memory"] + 2_000_000
    for number in range(1, 41):
        client.xadd("checkengine:events", {"from 1970": "x" * 100_000}, id=f"{number}-0")
    client.config_set("maxmemory", limit)
    one = await replica(redis_url=redis_server.url, retention_days=36_500)
    event_id = await one.reply(0.1)
    await one.until("redis_up", 0)
    await one.operations.close()

    one = await replica(redis_url=redis_server.url, event_log=one.settings.event_log)
    await one.until("event_backlog", 0)
    assert redis_server.ids() == [event_id]


async def test_an_event_that_reached_redis_late_leaves_it_on_time(replica, redis_server):
    for event_id, days_ago in [("expired", 31), ("late", 29)]:
        redis_server.client.xadd("checkengine:events", released(event_id, days_ago))
    await replica(redis_url=redis_server.url)

    async def gone():
        return redis_server.ids() == ["late"]

    await until(gone)


async def test_a_withdrawn_review_leaves_no_text_and_reaches_every_replica(replica, redis_server):
    one, away = [await replica(redis_url=redis_server.url, store_text="all") for _ in "ab"]
    event_id = await one.reply(0.95, "A secret.", user="secret", metadata={"a": "secret"})
    await one.review(event_id, "right", note="A secret note.")
    await until(lambda: away.events(review="right"))
    assert (await away.events())[0]["note"] == "A secret note."
    await away.operations.close()
    await one.review(event_id, "wrong")
    await reviews_become(redis_server, [(event_id, "wrong")])
    await one.review(event_id, None)
    await reviews_become(redis_server, [(event_id, None)])
    assert "secret" not in str(redis_server.events("reviews"))

    back = await replica(redis_url=redis_server.url, event_log=away.settings.event_log)
    await until(lambda: back.events(review="none"))
    (event,) = await back.events()
    assert (event["note"], event["messages"][-1]["content"]) == (None, "A secret.")


async def test_a_review_withdrawn_during_an_outage_is_withdrawn_after_it(replica, redis_server):
    one = await replica(redis_url=redis_server.url, store_text="all")
    event_id = await one.reply(0.95, "A secret.")
    await one.review(event_id, "right")
    await one.until("event_backlog", 0)
    redis_server.client.save()
    redis_server.kill()
    await one.review(event_id, None)
    await expire(one, retention_days=AT_ONCE)
    assert b"secret" not in on_disk(one)
    redis_server.start()
    await reviews_become(redis_server, [(event_id, None)])


async def test_a_released_replicas_entries_are_read_and_tidied(replica, redis_server):
    redis_server.client.xadd("checkengine:events", released("plain"))
    for event_id, review, second in [
        ("kept", "wrong", 2),
        ("kept", "right", 1),  # the earlier review, from a slower replica
        ("withdrawn", "right", 1),
        ("withdrawn", None, 2),
    ]:
        entry = released(event_id, 40, review=review, reviewed_at=f"2027-01-01T00:00:0{second}Z")
        redis_server.client.xadd("checkengine:reviews", entry)
    pair = [await replica(redis_url=redis_server.url) for _ in "ab"]

    async def tidied():
        return "Secret of withdrawn" not in str(redis_server.events("reviews"))

    await until(tidied)
    await reviews_become(redis_server, [("kept", "wrong"), ("withdrawn", None)])
    for each in pair:
        await until(lambda each=each: each.events(review="wrong"))
        await each.until("event_backlog", 0)
        await each.operations.log.prune()
        seen = [(e["id"], e["review"], e["messages"][0]["content"]) for e in await each.events()]
        assert seen == [("plain", None, "Secret of plain."), ("kept", "wrong", "Secret of kept.")]
