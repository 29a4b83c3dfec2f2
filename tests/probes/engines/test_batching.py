"""Requests that share an engine get their own rows, and do not hold one another up."""

import asyncio

import pytest
from prometheus_client import REGISTRY

from checkengine_probes.engines.base import Sampling
from tests.probes.engines.rig import EXACT, SLOTS, collect, random_ids, tokens_of

pytestmark = pytest.mark.anyio


async def check_together(rig, prompts, max_tokens):
    """Generate from and project each prompt, all at once, and check every row."""

    async def generate(prompt):
        return prompt, await collect(rig.engine, prompt, max_tokens)

    generated, projected = await asyncio.gather(
        asyncio.gather(*map(generate, prompts)),
        asyncio.gather(*(rig.engine.project(prompt, len(prompt) // 3) for prompt in prompts)),
    )
    for (prompt, steps), rows in zip(generated, projected, strict=True):
        assert len(steps) == max_tokens
        assert rig.reply_drift(prompt, steps).max() < EXACT
        assert rig.drift(rows, prompt, len(prompt) // 3).max() < EXACT
    return [tokens_of(steps) for _, steps in generated]


async def test_a_batch_of_very_unequal_lengths_equals_each_alone(tiny):
    prompts = [random_ids(length, seed=length) for length in (1, 2, 600, 33, 129, 5, 270)]
    together = await check_together(tiny, prompts, 12)
    assert together == [tokens_of(await collect(tiny.engine, p, 12)) for p in prompts]


async def test_cached_prefixes_leave_the_rows_in_place(tiny):
    prefix = random_ids(200, seed=10)
    await collect(tiny.engine, prefix, 2)
    before = tiny.engine.num_cached_tokens
    prompts = [prefix, prefix + random_ids(3, 11), prefix + random_ids(150, 12), prefix[:130]]
    await check_together(tiny, prompts, 8)
    assert tiny.engine.num_cached_tokens - before >= 128 * len(prompts)


def vllm_preemptions():
    samples = [sample for metric in REGISTRY.collect() for sample in metric.samples]
    return sum(sample.value for sample in samples if sample.name == "vllm:num_preemptions_total")


async def test_preempted_requests_resume_with_their_own_rows(tiny, engine_name, monkeypatch):
    evictions = []
    if engine_name == "transformers":
        scheduler, shrink = tiny.engine.scheduler, tiny.engine.scheduler.shrink

        def counted():
            running = len(scheduler.running)
            result = shrink()
            evictions.extend(range(running - len(scheduler.running)))
            return result

        monkeypatch.setattr(scheduler, "shrink", counted)
        monkeypatch.setattr(scheduler, "max_cache_bytes", 1500 * 4 * 128 * 4)  # 1,500 tokens
    before = vllm_preemptions()
    await check_together(tiny, [random_ids(300, seed) for seed in range(20, 20 + SLOTS)], 130)
    assert evictions or vllm_preemptions() > before


async def test_a_short_request_never_waits_for_a_long_reply(tiny):
    long = tiny.engine.generate(random_ids(8, seed=30), Sampling(900))
    await anext(long)
    rest = asyncio.create_task(drain(long))
    assert len(await collect(tiny.engine, random_ids(8, seed=31), 3)) == 3
    await tiny.engine.project(random_ids(8, seed=32), 2)
    assert not rest.done()
    rest.cancel()


async def test_a_short_request_never_waits_for_a_long_prompt(tiny):
    long = asyncio.create_task(tiny.engine.project(random_ids(1000, seed=33), 999))
    await asyncio.sleep(0)
    await tiny.engine.project(random_ids(8, seed=34), 2)
    assert not long.done()
    await long


async def drain(steps):
    return [step async for step in steps]


@pytest.mark.parametrize("how", ["close", "cancel"])
async def test_an_abandoned_reply_frees_its_slot(tiny, how):
    """Every slot is taken, and the first to come free by itself would be the witness's."""
    witness = tiny.engine.generate(random_ids(4, seed=40), Sampling(300))
    others = [tiny.engine.generate(random_ids(4, s), Sampling(370)) for s in range(SLOTS - 1)]
    await asyncio.gather(*map(anext, [witness, *others]))
    rest = asyncio.create_task(drain(witness))
    for other in others:
        if how == "close":
            await other.aclose()
        else:
            reader = asyncio.create_task(drain(other))
            await asyncio.sleep(0)
            reader.cancel()
    assert len(await collect(tiny.engine, random_ids(4, seed=41), 5)) == 5
    assert not rest.done()
    rest.cancel()
