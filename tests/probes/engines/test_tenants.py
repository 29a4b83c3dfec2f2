"""The embedded engine keeps its callers apart, and shares its work fairly between them."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, aclosing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkengine_probes.engines.base import Sampling
from checkengine_probes.engines.transformers.request import Request
from checkengine_probes.engines.transformers.scheduler import Scheduler
from tests.probes.engines.rig import EXACT, SLOTS, collect, random_ids, tokens_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def engine_name():
    return "transformers"


async def test_a_prefix_is_cached_for_its_tenant_alone(tiny):
    engine, ids, reused = tiny.engine, random_ids(100, seed=200), []
    for tenant in ("a", "b", "a"):
        before = engine.num_cached_tokens
        await engine.project(ids, 90, tenant)
        reused.append(engine.num_cached_tokens - before)
    before = engine.num_cached_tokens
    await asyncio.gather(*(anext(engine.generate(ids, Sampling(1), name)) for name in "cd"))
    assert [*reused, engine.num_cached_tokens - before] == [0, 0, 90, 0]


async def test_a_newcomer_is_served_while_endless_replies_fill_the_batch(tiny):
    engine, prompts = tiny.engine, [random_ids(6, seed) for seed in range(201, 201 + 2 * SLOTS)]
    async with AsyncExitStack() as stack:
        endless = [engine.generate(prompt, Sampling(2000), "busy") for prompt in prompts]
        for reply in endless:
            await stack.enter_async_context(aclosing(reply))
        replies = [[step] for step in await asyncio.gather(*map(anext, endless[:SLOTS]))]
        queued = [asyncio.create_task(anext(reply)) for reply in endless[SLOTS:]]
        steps, _ = await asyncio.gather(
            collect(engine, prompts[0], 8), engine.project(prompts[1], 2)
        )
        assert not any(task.done() for task in queued)
        assert tiny.reply_drift(prompts[0], steps).max() < EXACT
        # Those that made room go on from where they were.
        for prompt, reply, steps in zip(prompts, endless, replies, strict=False):
            steps += [await anext(reply) for _ in range(30)]
            assert tiny.reply_drift(prompt, steps).max() < EXACT
        for task in queued:
            task.cancel()
        await asyncio.wait(queued)
    assert tokens_of(replies[-1]) == tokens_of(await collect(engine, prompts[SLOTS - 1], 31))


async def test_a_projection_stops_when_its_caller_leaves(tiny):
    scheduler = tiny.engine.scheduler
    before = scheduler.num_scheduled_tokens
    reads = [tiny.engine.project(random_ids(2000, seed), 1, "gone") for seed in range(2 * SLOTS)]
    tasks = [asyncio.create_task(read) for read in reads]
    await tiny.engine.project([1, 2], 1)
    for task in tasks:
        task.cancel()
    await collect(tiny.engine, [1, 2], 20)
    assert scheduler.num_scheduled_tokens - before < 4000
    assert not scheduler.waiting


def submit(scheduler, tenant, num_tokens):
    ids = random_ids(num_tokens, seed=len(scheduler.waiting) + len(scheduler.running))
    request = Request(ids, num_tokens, 1, lambda _: None, tenant, Sampling(10**6))
    scheduler.waiting.append(request)
    return request


def step(scheduler):
    """A step without a model, in which no reply ever ends."""
    batch = scheduler.schedule()
    assert len(scheduler.running) <= scheduler.max_batch_size
    for request, size in batch:
        request.num_computed += size
        if not request.num_pending:
            request.ids.append(0)
            request.num_generated += 1
    return batch


@given(places=st.integers(1, 6), counts=st.lists(st.integers(1, 8), min_size=1, max_size=5))
def test_every_tenant_gets_its_share_of_the_places(places, counts):
    scheduler, tokens = Scheduler(places, 256, 2**30, 0), Counter()
    for tenant, count in enumerate(counts):
        for _ in range(count):
            submit(scheduler, str(tenant), 3)
        step(scheduler)
    for _ in range(35 * len(counts)):
        tokens.update(request.tenant for request, _ in step(scheduler))
    held = Counter(request.tenant for request in scheduler.running)
    assert held.total() == min(places, sum(counts))
    assert all(held[request.tenant] >= max(held.values()) - 1 for request in scheduler.waiting)
    assert len(tokens) == len(counts)


def test_long_prompts_leave_another_tenant_half_of_each_step():
    scheduler = Scheduler(8, 256, 2**30, 0)
    for _ in range(20):
        submit(scheduler, "busy", 2000)
    for _ in range(10):  # by now all of them are overdue
        assert sum(size for _, size in step(scheduler)) >= 256
    newcomer = submit(scheduler, "new", 300)
    for _ in range(3):
        step(scheduler)
    assert newcomer.num_generated == 1
