"""What training takes from vLLM, and `checkengine train --engine vllm`, whose bundle must serve."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, SmolLM3Config, SmolLM3ForCausalLM

from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.engines.base import Sampling, Tap
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.monitor.startup import open_monitor
from tests.probes.engines.reference import Reference
from tests.probes.engines.rig import (
    CRAMPED,
    SLOTS,
    SMALL_CACHE,
    collect,
    random_ids,
    rows_of,
    tokens_of,
)
from tests.support.models import FLOAT32

pytestmark = [pytest.mark.vllm, pytest.mark.anyio]

LAYERS, WIDTH = (1, 2, 3, 4), 128


@pytest.fixture
def smollm3(qwen_model, tmp_path):
    """Tiny and random. vLLM has no class for it, and runs it through transformers."""
    tokenizer = AutoTokenizer.from_pretrained(qwen_model)
    tokenizer.save_pretrained(tmp_path)
    torch.manual_seed(0)
    config = SmolLM3Config(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=256,
        num_hidden_layers=len(LAYERS),
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.1,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], tokenizer.eos_token_id),
    )
    SmolLM3ForCausalLM(config).save_pretrained(tmp_path)
    return find_checkpoint(str(tmp_path))


async def test_two_workers_give_whole_streams_and_ratings(smollm3):
    reference = Reference(smollm3.path)

    def check(rows, ids, start):
        expected = reference.rows(ids, start, LAYERS, [torch.eye(WIDTH)] * len(LAYERS))
        np.testing.assert_allclose(rows, expected, atol=1e-3 * expected.std())

    async def read(ids):
        start = len(ids) // 3
        steps, (rows, logprobs) = await asyncio.gather(
            collect(engine, ids, 5), engine.project_and_rate(ids, start)
        )
        check(rows_of(steps), ids + tokens_of(steps), len(ids))
        check(rows, ids, start)
        check(await engine.project(ids, start), ids, start)
        expected = reference.logits(ids[:-1], len(ids) - start).log_softmax(-1)
        np.testing.assert_allclose(logprobs, expected[range(len(rows)), ids[start:]], atol=1e-3)

    arguments = CRAMPED | SMALL_CACHE | {"enforce_eager": True, "tensor_parallel_size": 2}
    options = EngineOptions("vllm", "float32", "auto", SLOTS, arguments)
    engine = await open_engine(smollm3, Tap(LAYERS), options)
    try:
        await asyncio.gather(*(read(random_ids(length, length)) for length in (3, 300, 40)))
    finally:
        await engine.close()


async def test_training_on_vllm_gives_a_bundle_that_serves(qwen_model, tmp_path):
    command = [sys.executable, "-m", "checkengine", "train", "--model", qwen_model]
    command += ["--out", str(tmp_path / "run"), "--limit=30"]
    command += ["--reply-tokens=8", "--argument-tokens=8", "--dtype=float32", "--engine=vllm"]
    command += ["--enforce-eager", *(f"--{name}={value}" for name, value in SMALL_CACHE.items())]
    result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    monitor = await open_monitor(None, tmp_path / "run", FLOAT32, allow_weak_probe=True)
    try:
        prompt = monitor.chat.render([{"role": "user", "content": "Hello."}])
        assert (await monitor.generate(prompt, Sampling(5))).deception.probability is not None
    finally:
        await monitor.engine.close()
