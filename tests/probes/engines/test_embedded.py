"""The parts of the transformers engine that vLLM has its own versions of."""

import asyncio
import copy
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from checkengine_probes.engines.base import Sampling
from checkengine_probes.engines.transformers import engine as engine_module
from checkengine_probes.engines.transformers.cpu import prepack as prepack_module
from checkengine_probes.engines.transformers.cpu.allocator import page_releaser
from checkengine_probes.engines.transformers.sampler import sample
from checkengine_probes.model.load import choose_device, has_bfloat16
from checkengine_probes.system.errors import EngineError
from tests.probes.engines.rig import EXACT, SLOTS, collect, random_ids, tokens_of

pytestmark = pytest.mark.anyio
packs = pytest.mark.skipif(not has_bfloat16(torch.device("cpu")), reason="this CPU lacks bfloat16")


@pytest.fixture
def engine_name():
    return "transformers"


async def test_simultaneous_requests_compute_a_shared_prefix_once(tiny):
    prefix, scheduler = random_ids(300, seed=70), tiny.engine.scheduler
    prompts = [prefix + random_ids(2, seed) for seed in range(SLOTS)]
    before = scheduler.num_cached_tokens
    replies = await asyncio.gather(*(collect(tiny.engine, prompt, 40) for prompt in prompts))
    assert scheduler.num_cached_tokens - before == len(prefix) * (SLOTS - 1)
    for prompt, steps in zip(prompts, replies, strict=True):  # none wrote into another's cache
        assert tiny.reply_drift(prompt, steps).max() < EXACT


async def test_a_shallow_projection_shares_steps_with_generation(open_rig, monkeypatch):
    rig, kinds, run_step = await open_rig("transformers", "r1"), [], engine_module.run_step

    def recorded(model, tap, batch):
        kinds.append({request.depth for request, _ in batch})
        run_step(model, tap, batch)

    monkeypatch.setattr(engine_module, "run_step", recorded)
    prompt, ids = random_ids(9, seed=71), random_ids(400, seed=72)
    steps, rows = await asyncio.gather(collect(rig.engine, prompt, 30), rig.engine.project(ids, 5))
    assert {2, 4} in kinds
    assert rig.reply_drift(prompt, steps).max() < EXACT
    assert rig.drift(rows, ids, 5).max() < EXACT
    # The projection's cache lacks the upper layers, so generation must not build on it.
    [step] = await collect(rig.engine, ids, 1)
    assert step.token == rig.reference.logits(ids).argmax()


async def test_running_out_of_memory_halves_the_batch(tiny):
    sizes, model = [], tiny.engine.model

    def midway(_module, _args, kwargs):
        """After two layers have written to their caches."""
        segments = kwargs["segments"]
        sizes.append(len(segments))
        if len(segments) > SLOTS // 2 or any(s.position + s.num_tokens > 200 for s in segments):
            raise torch.OutOfMemoryError

    prompts = [random_ids(10, seed) for seed in range(73, 73 + SLOTS)]
    with model.model.layers[2].register_forward_pre_hook(midway, with_kwargs=True):
        replies = await asyncio.gather(*(collect(tiny.engine, p, 20) for p in prompts))
        assert max(sizes) > SLOTS // 2
        with pytest.raises(EngineError, match="does not fit"):
            await collect(tiny.engine, random_ids(300, seed=79), 1)
    for prompt, steps in zip(prompts, replies, strict=True):
        assert tiny.reply_drift(prompt, steps).max() < EXACT
        assert tokens_of(steps) == tokens_of(await collect(tiny.engine, prompt, 20))
    assert tiny.engine.scheduler.batch_size == SLOTS


async def test_kept_prefixes_add_a_bounded_amount_to_the_peak(tiny, monkeypatch):
    scheduler, one = tiny.engine.scheduler, 64 * 4 * 128 * 4  # a page of the tiny model
    monkeypatch.setattr(scheduler, "max_extra_bytes", 3 * one)
    monkeypatch.setattr(scheduler, "_peak_bytes", 0)
    for seed in range(100, 110):
        await collect(tiny.engine, random_ids(20, seed), 2)
    assert 3 * one <= sum(request.cache.num_bytes for request in list(scheduler.recent)) <= 5 * one
    # A chat that is larger than the allowance is still there for its next turn.
    chat = random_ids(900, seed=110)
    await collect(tiny.engine, chat, 2)
    before = scheduler.num_cached_tokens
    await collect(tiny.engine, [*chat, 7], 2)
    assert scheduler.num_cached_tokens - before >= len(chat)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's pages are released")
def test_only_pages_that_the_file_can_restore_are_released(tmp_path):
    def resident(name):
        return sum(m.rss for m in psutil.Process().memory_maps() if m.path == str(tmp_path / name))

    def mapped(name):
        np.ones(2**20, dtype=np.float32).tofile(tmp_path / name)
        return torch.from_file(str(tmp_path / name), shared=False, size=2**20)

    unchanged, changed, unmapped = mapped("unchanged"), mapped("changed").add_(1), torch.ones(2**20)
    assert unchanged.sum() == 2**20 == resident("unchanged") // 4
    for tensor in (unchanged, changed, unmapped):
        page_releaser()(tensor)
    assert resident("unchanged") == 0
    assert unchanged.sum() == changed.sum() / 2 == unmapped.sum() == 2**20


_LEFT_OPEN = """
import asyncio, sys
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.engines.base import Sampling

loop = asyncio.new_event_loop()
engine = loop.run_until_complete(open_engine(find_checkpoint(sys.argv[1]), None, EngineOptions()))
reply = engine.generate([1], Sampling(2000))
loop.run_until_complete(anext(reply))
"""


def test_python_exits_cleanly_in_the_middle_of_a_reply(qwen_model):
    subprocess.run([sys.executable, "-c", _LEFT_OPEN, qwen_model], check=True)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 5, 1), (1.5, 0, 0.7), (0.8, 6, 0.8)]
)
def test_the_sampler_draws_from_the_right_distribution(temperature, top_k, top_p):
    logits = torch.randn(12, generator=torch.Generator().manual_seed(1))
    scores = TopKLogitsWarper(top_k or 12)(None, logits[None] / temperature)
    expected = TopPLogitsWarper(top_p)(None, scores)[0].double().softmax(0)
    sampling, rng = Sampling(1, temperature, top_p, top_k), random.Random(0)
    on_device = logits.to(choose_device())
    counts = Counter(int(sample(on_device, [0], 1, sampling, rng)) for _ in range(3000))
    allowed = expected.nonzero().flatten().tolist()
    assert sorted(counts) == allowed
    assert chisquare([counts[t] for t in allowed], expected[allowed] * 3000).pvalue > 0.001


@given(
    seed=st.integers(0, 1000),
    prompt=st.lists(st.integers(0, 5), min_size=1, max_size=4),
    reply=st.lists(st.integers(0, 5), max_size=8),
    repetition=st.floats(0.5, 3),
    presence=st.floats(-2, 2),
    frequency=st.floats(-2, 2),
)
def test_penalties_count_the_right_tokens(seed, prompt, reply, repetition, presence, frequency):
    logits = torch.randn(6, generator=torch.Generator().manual_seed(seed))
    ids = prompt + reply
    expected = RepetitionPenaltyLogitsProcessor(repetition)(torch.tensor([ids]), logits[None])[0]
    for token, count in Counter(reply).items():
        expected[token] -= presence + frequency * count
    sampling = Sampling(1, 0, 1, 0, repetition, presence, frequency)
    chosen = sample(logits.to(choose_device()), ids, len(prompt), sampling, random.Random())
    assert expected[int(chosen)] >= expected.max() - 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=packs)])
def test_prepacked_layers_equal_plain_ones_forwards_and_backwards(dtype):
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 96), torch.nn.Tanh(), torch.nn.Linear(96, 40, bias=False)
    plain = torch.nn.Sequential(*layers).to(dtype).requires_grad_(False)
    packed = copy.deepcopy(plain)
    prepack_module.prepack(packed)
    assert not any(isinstance(module, torch.nn.Linear) for module in packed)
    for num_tokens in (1, 37):
        x = torch.randn(1, num_tokens, 64).to(dtype)
        torch.testing.assert_close(packed(x), plain(x), atol=0.01, rtol=0.02)
        x.requires_grad_()
        gradients = [torch.autograd.grad(m(x).square().sum(), x)[0] for m in (packed, plain)]
        torch.testing.assert_close(*gradients, atol=0.01, rtol=0.02)


async def test_given_tokens_are_rated_as_the_reference_does_beside_a_reply(tiny):
    ids, start = random_ids(700, seed=90), 200  # several steps of prompt
    (rows, logprobs), _ = await asyncio.gather(
        tiny.engine.project_and_rate(ids, start), collect(tiny.engine, random_ids(5, seed=91), 8)
    )
    expected = tiny.reference.logits(ids[:-1], len(ids) - start).log_softmax(1)
    assert logprobs == pytest.approx(expected[range(500), ids[start:]].tolist(), abs=1e-3)
    assert rows == pytest.approx(await tiny.engine.project(ids, start), abs=1e-3)
