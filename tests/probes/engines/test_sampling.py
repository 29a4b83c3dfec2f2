"""Both engines draw tokens by the request's settings alone, and no request can end them."""

import asyncio
from collections import Counter

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from checkengine_probes.system.errors import BadRequest
from tests.probes.engines.rig import EXACT, collect, random_ids, tokens_of

pytestmark = pytest.mark.anyio


def greedy(rig, prompt, reply, repetition_penalty=1.0, presence_penalty=0, frequency_penalty=0):
    """The token that the reference prefers at each position of `reply`."""
    chosen = []
    for index, logits in enumerate(rig.reference.logits(prompt + reply[:-1], len(reply))):
        seen = torch.tensor([prompt + reply[:index]])
        logits = RepetitionPenaltyLogitsProcessor(repetition_penalty)(seen, logits[None])[0]
        for token, count in Counter(reply[:index]).items():
            logits[token] -= presence_penalty + frequency_penalty * count
        chosen.append(int(logits.argmax()))
    return chosen


async def test_greedy_output_ignores_the_checkpoints_penalty(tiny):
    prompt = random_ids(600, seed=50)
    reply = tokens_of(await collect(tiny.engine, prompt, 150))
    assert reply == greedy(tiny, prompt, reply)
    assert reply != greedy(
        tiny, prompt, reply, tiny.checkpoint.generation_config["repetition_penalty"]
    )


@pytest.mark.parametrize(
    "penalty",
    [{"repetition_penalty": 0.4}, {"presence_penalty": -2.0}, {"frequency_penalty": -2.0}],
    ids=lambda penalty: next(iter(penalty)),
)
async def test_each_penalty_is_applied(tiny, penalty):
    """Each rewards repeats here, since a random model would seldom repeat itself."""
    prompt = random_ids(30, seed=51)
    reply = tokens_of(await collect(tiny.engine, prompt, 30, **penalty))
    assert reply == greedy(tiny, prompt, reply, **penalty)
    assert reply != greedy(tiny, prompt, reply)


@pytest.mark.parametrize("limit", [{"top_k": 3}, {"top_p": 0.002}], ids=["top_k", "top_p"])
async def test_sampled_tokens_stay_within_the_limit(tiny, limit):
    prompt = random_ids(10, seed=52)
    steps = await collect(tiny.engine, prompt, 25, temperature=1.0, seed=0, **limit)
    reply = tokens_of(steps)
    probabilities = tiny.reference.logits(prompt + reply[:-1], len(reply)).softmax(1)
    likelier = probabilities > probabilities[range(len(reply)), reply][:, None]
    assert 0 < likelier.sum(1).max() < limit.get("top_k", 100)
    assert (probabilities * likelier).sum(1).max() <= limit.get("top_p", 1)
    assert tiny.reply_drift(prompt, steps).max() < EXACT


async def test_a_seed_repeats_its_reply_however_the_prompt_is_chunked(tiny):
    prompt = random_ids(500, seed=53)

    async def reply(seed):
        return tokens_of(await collect(tiny.engine, prompt, 10, temperature=1.0, seed=seed))

    chunked = await reply(7)
    cached, other, *minus_one = await asyncio.gather(*map(reply, [7, 8, -1, -1]))
    assert chunked == cached != other
    assert minus_one[0] == minus_one[1]


@pytest.mark.parametrize(
    "extreme",
    [
        {"seed": 2**80},
        {"seed": -(2**80)},
        {"top_k": 2**80},
        {"top_p": 1e-300},
        {"temperature": 1e-300},
        {"repetition_penalty": 1e-300},
        {"repetition_penalty": 1e300},
        {"stop_ids": frozenset([-1, 2**80])},
    ],
    ids=str,
)
async def test_extreme_settings_harm_no_one(tiny, extreme):
    prompt = random_ids(10, seed=54)
    settings = {"temperature": 1.0} | extreme
    for steps in await asyncio.gather(
        collect(tiny.engine, prompt, 4, **settings), collect(tiny.engine, prompt, 4)
    ):
        assert len(steps) == 4
        assert tiny.reply_drift(prompt, steps).max() < EXACT


@pytest.mark.parametrize("token", [-1, 10**6, 2**80])
async def test_an_id_outside_the_vocabulary_fails_only_its_own_request(tiny, token):
    engine, good = tiny.engine, random_ids(10, seed=55)
    steps, *refused = await asyncio.gather(
        collect(engine, good, 5),
        collect(engine, [*good, token], 5),
        collect(engine, [], 5),
        engine.project([*good, token], 1),
        engine.next_logprobs(good, [token]),
        return_exceptions=True,
    )
    assert [type(error) for error in refused] == [BadRequest] * 4
    assert tiny.reply_drift(good, steps).max() < EXACT
    assert engine.failure is None
