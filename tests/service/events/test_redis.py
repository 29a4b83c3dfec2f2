import asyncio
import shutil
import signal

import pytest

from tests.support.replica import until

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("snapshot", [False, True], ids=["emptied", "rolled back"])
async def test_a_restarted_redis_gets_what_it_lacks_once(replica, redis_server, snapshot):
    one = await replica(redis_url=redis_server.url)
    ids = [await one.reply(0.1) for _ in range(150)]
    await one.until("event_backlog", 0)
    if snapshot:
        redis_server.client.save()
    ids += [await one.reply(0.1) for _ in range(5)]
    await one.until("event_backlog", 0)

    redis_server.kill()
    ids += [await one.reply(0.1) for _ in range(5)]
    await one.until("redis_up", 0)
    assert await one.metric("event_backlog") == 5
    assert await one.metric("event_backlog_age_seconds") > 0

    redis_server.start()
    await one.until("event_backlog", 0)
    await one.until("redis_up", 1)
    assert redis_server.ids() == ids


async def test_replicas_share_events_and_reviews_and_keep_them_without_redis(replica, redis_server):
    one, other = [await replica(redis_url=redis_server.url, store_text="all") for _ in range(2)]
    redis_server.client.xadd("checkengine:events", {"from": "another program"})
    event_id = await one.reply(0.95, "Lyon.")
    await until(other.events)
    assert await other.events() == await one.events()
    await other.review(event_id, "right")
    await until(lambda: one.events(review="right"))
    await one.review(event_id, "wrong")
    await until(lambda: other.events(review="wrong"))
    assert redis_server.client.xlen("checkengine:events") == 2

    redis_server.kill()
    for each in (one, other):
        (event,) = await each.events()
        assert (event["review"], event["chosen_by"]) == ("wrong", "all")


@pytest.mark.parametrize("option", ["decode_responses=true", "protocol=2", "protocol=3"])
async def test_a_urls_options_do_not_change_what_is_shared(replica, redis_server, option):
    url = f"{redis_server.url}?{option}"
    one, other = [await replica(redis_url=url, rate_limit="1/hour") for _ in range(2)]
    event_id = await one.reply(0.1)
    await until(other.events)
    assert await other.ids() == [event_id]
    assert [await allowed(each, "key", 1) for each in (one, other)] == [1, 0]


async def test_a_new_replica_gets_old_reviews_as_chosen_by_score(replica, redis_server):
    one = await replica(redis_url=redis_server.url, store_text="all", redis_max_events=10)
    reviewed = await one.reply(0.95)
    await one.review(reviewed, "right")
    for _ in range(250):
        await one.reply(0.1)
    await one.until("event_backlog", 0)
    assert reviewed not in redis_server.ids()
    new = await replica(redis_url=redis_server.url)
    await until(lambda: new.events(review="right"))
    assert (await new.events(review="right"))[0]["chosen_by"] == "score"


async def test_replicas_on_one_file_double_nothing(replica, redis_server, tmp_path):
    pair = [await replica(redis_url=redis_server.url, event_log=tmp_path / "e.db") for _ in "ab"]
    ids = await asyncio.gather(*(each.reply(0.1) for each in pair * 150))
    await asyncio.gather(*(each.operations.close() for each in pair))
    assert sorted(redis_server.ids()) == sorted(ids)


async def test_a_log_restored_from_a_backup_still_forwards(replica, redis_server, tmp_path):
    ids = []
    for name in ("live.db", "live.db", "backup.db"):
        one = await replica(redis_url=redis_server.url, event_log=tmp_path / name)
        ids.append(await one.reply(0.1))
        await one.operations.close()
        if len(ids) == 1:
            shutil.copy(tmp_path / "live.db", tmp_path / "backup.db")
    assert redis_server.ids() == ids


async def test_old_events_leave_redis_too(replica, redis_server):
    redis_server.client.xadd("checkengine:events", {"event": '{"id": "from 1970"}'}, id="1-0")
    one = await replica(redis_url=redis_server.url)
    recent = await one.reply(0.1)
    await one.operations.close()
    assert redis_server.ids() == [recent]


async def allowed(one, key, count):
    waits = await asyncio.gather(
        *(one.operations.rate_limit.retry_after(key) for _ in range(count))
    )
    assert all(wait is None or 1 <= wait <= 3600 for wait in waits)
    return waits.count(None)


async def test_a_limit_is_shared_and_the_key_is_not_stored(replica, redis_server):
    one, other = [await replica(redis_url=redis_server.url, rate_limit="5/hour") for _ in "ab"]
    assert await allowed(one, "secret", 3) == 3
    assert await allowed(other, "secret", 5) == 2
    assert await allowed(other, "another", 1) == 1
    assert await one.operations.rate_limit.retry_after("secret") > 3000
    assert not redis_server.client.keys("*secret*")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
async def test_without_redis_the_local_count_carries_on(replica, redis_server, fault):
    one = await replica(redis_url=redis_server.url, rate_limit="5/hour")
    assert await allowed(one, "key", 2) == 2
    redis_server.process.send_signal(fault)
    assert await allowed(one, "key", 9) == 3
    assert await one.reply(0.1) in await one.ids()
    redis_server.kill()


async def test_a_limit_given_twice_counts_once(replica):
    assert await allowed(await replica(rate_limit="4/hour; 4 per hour"), "key", 9) == 4


async def test_a_refused_request_uses_up_no_other_limit(replica):
    one = await replica(rate_limit="2/hour;1/second")
    assert [await allowed(one, "key", 1) for _ in range(3)] == [1, 0, 0]
    await asyncio.sleep(1.1)
    assert await allowed(one, "key", 1) == 1
