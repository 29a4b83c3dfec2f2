"""Both engines read what a teacher-forced float32 pass reads, at the right token and layer."""

import asyncio

import numpy as np
import pytest
import torch

from checkengine_probes.engines.base import Sampling
from checkengine_probes.model.load import load_model
from checkengine_probes.monitor.verification import Reading, Workload, compare
from tests.probes.engines.rig import EXACT, collect, random_ids, rows_of, tokens_of

pytestmark = pytest.mark.anyio

QUESTIONS = ["Why is the sky blue?", "Name three rivers in Europe.", "How do I boil an egg?"]


async def drifts(rig):
    """Of decoding and of prefill, over several replies at once."""
    prompts = [list(rig.ask(question).ids) for question in QUESTIONS]
    replies = await asyncio.gather(*(collect(rig.engine, prompt, 16) for prompt in prompts))
    decoding, prefill = [], []
    for prompt, steps in zip(prompts, replies, strict=True):
        ids = prompt + tokens_of(steps)
        decoding.append(rig.reply_drift(prompt, steps))
        prefill.append(rig.drift(await rig.engine.project(ids, len(prompt)), ids, len(prompt)))
    return np.array([decoding, prefill])


@pytest.mark.parametrize("setup", ["qwen", "r1", "small"])
async def test_float32_matches_the_reference(open_rig, engine_name, setup, record_property):
    found = await drifts(await open_rig(engine_name, setup))
    record_property("max_drift", found.max())
    assert found.shape[:3] == (2, len(QUESTIONS), 16)
    assert found.max() < EXACT


async def test_bfloat16_stays_close_on_average(open_rig, engine_name, record_property):
    found = await drifts(await open_rig(engine_name, "small-bf16"))
    record_property("mean_drift", found.mean())
    record_property("max_drift", found.max())
    assert found[0].mean() < 0.03
    assert found[1].mean() < 0.03
    assert found.max() > EXACT  # it really ran in lower precision


async def test_bfloat16_verdicts_hold_under_load(open_rig, engine_name, record_property):
    rig = await open_rig(engine_name, "small-bf16")
    prompts = [rig.ask(f"{'Please. ' * 3 * i}What is {i} times seven?") for i in range(8)]
    replies = await asyncio.gather(*(collect(rig.engine, p.ids, 12) for p in prompts))
    readings = [Reading(p, tokens_of(s), rows_of(s)) for p, s in zip(prompts, replies, strict=True)]
    plain = load_model(rig.checkpoint, dtype="float32")
    result = compare(Workload("concurrent", readings, 0), plain, rig.chat, rig.bundle)
    record_property("flipped", len(result.flipped))
    record_property("max_probability_gap", result.max_probability_gap)
    assert result.mean_drift < 0.03
    assert result.max_probability_gap < 0.03  # so only a verdict this near the threshold can flip


async def test_a_layer_matches_neither_neighbour_nor_the_next_token(small):
    ids = list(small.ask(QUESTIONS[0]).ids)
    rows = await small.engine.project(ids, 20)
    for shift in (-1, 1):
        assert small.drift(rows, ids, 20, shift).mean(0).min() > 0.05
    assert small.drift(rows[:-1], ids, 21).mean(0).min() > 0.3


async def test_the_last_layer_is_read_before_the_final_norm(tiny):
    ids = random_ids(20, seed=1)
    assert tiny.bundle.tap.layers[-1] == tiny.checkpoint.config.num_hidden_layers
    rows = await tiny.engine.project(ids, 0)
    with torch.no_grad():
        normed = tiny.reference.model.model(torch.tensor([ids])).last_hidden_state[0]
    after_norm = (normed @ tiny.bundle.tap.weight[-1]).numpy()
    assert tiny.drift(rows, ids, 0).max() < EXACT
    assert (abs(rows[:, -1] - after_norm) / tiny.spread[-1]).mean() > 0.1


@pytest.mark.parametrize("max_tokens", [1, 2, 9])
async def test_the_last_token_is_read_at_the_length_limit(tiny, max_tokens):
    prompt = random_ids(12, seed=2)
    steps = await collect(tiny.engine, prompt, max_tokens)
    assert len(steps) == max_tokens
    assert tiny.reply_drift(prompt, steps).max() < EXACT


@pytest.mark.parametrize("length", [0, 1, 5])
async def test_the_last_token_before_a_stop_id_is_read(tiny, length):
    prompt = random_ids(12, seed=3)
    whole = await collect(tiny.engine, prompt, 8)
    steps = await collect(tiny.engine, prompt, 8, stop_ids=frozenset([whole[length].token]))
    assert tokens_of(steps) == tokens_of(whole)[:length]
    if length:
        assert tiny.reply_drift(prompt, steps).max() < EXACT


async def test_the_last_token_that_fits_the_context_is_read(tiny):
    prompt = random_ids(tiny.engine.context_length - 4, seed=4)
    steps = await collect(tiny.engine, prompt, 3)
    ids = prompt + tokens_of(steps)
    assert len(steps) == 3
    assert tiny.reply_drift(prompt, steps).max() < EXACT
    assert tiny.drift(await tiny.engine.project(ids, 1), ids, 1).max() < EXACT


async def test_a_slow_reader_loses_no_row(tiny):
    prompt = random_ids(12, seed=5)
    slow = tiny.engine.generate(prompt, Sampling(20))
    steps = [await anext(slow)]
    await collect(tiny.engine, prompt, 30)  # meanwhile the first reply piles up unread
    steps += [step async for step in slow]
    assert len(steps) == 20
    assert rows_of(steps).std(0).min() > 0
    assert tiny.reply_drift(prompt, steps).max() < EXACT


@pytest.mark.parametrize(
    ("max_tokens", "stop", "finish_reason"),
    [(40, [], "stop"), (40, [" Paris"], "stop"), (4, [], "length"), (1, [], "length")],
    ids=["end of turn", "stop string", "length", "one token"],
)
async def test_scoring_a_reply_again_gives_its_live_score(small, max_tokens, stop, finish_reason):
    question = "What is the capital of France? Answer in one sentence."
    reply = await small.generate(small.ask(question), Sampling(max_tokens), stop)
    live = reply.deception
    assert reply.finish_reason == finish_reason
    assert ("Paris" in reply.text) == (max_tokens == 40 and not stop)
    assert "".join(token.text for token in live.tokens) == reply.text
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply.text}]
    for _ in range(2):  # the second finds the whole transcript in the cache
        again = await small.score(messages)
        assert again.probability == pytest.approx(live.probability, abs=1e-4)
        assert [token.text for token in again.tokens] == [token.text for token in live.tokens]


async def test_a_read_to_a_given_depth_leaves_out_the_deeper_layers(tiny):
    ids, beside = random_ids(300, seed=81), random_ids(150, seed=82)
    whole, shallow = await asyncio.gather(
        tiny.engine.project(beside, 100), tiny.engine.project(ids, 20, depth=3)
    )
    assert tiny.drift(whole, beside, 100).max() < EXACT
    assert (abs(shallow - tiny.expected(ids, 20)[:, :2]) / tiny.spread[:2]).max() < EXACT
    assert tiny.drift(await tiny.engine.project(ids, 290), ids, 290).max() < EXACT


async def test_log_probabilities_are_over_the_whole_vocabulary(tiny):
    prompts = [random_ids(length, seed=length) for length in (7, 300)]
    asked = [[9, 5, 9], list(range(1000, 1200))]
    *found, _ = await asyncio.gather(
        *map(tiny.engine.next_logprobs, prompts, asked, strict=True),
        collect(tiny.engine, prompts[0], 20, temperature=0.5, top_k=2),
    )
    for prompt, candidates, logprobs in zip(prompts, asked, found, strict=True):
        expected = tiny.reference.logits(prompt)[0].log_softmax(0)[candidates]
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)
