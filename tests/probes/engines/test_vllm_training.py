"""`checkengine train --engine vllm`, whose bundle must serve."""

import asyncio
import subprocess
import sys

import pytest

from checkengine_probes.engines.base import Sampling
from checkengine_probes.monitor.startup import open_monitor
from tests.probes.engines.rig import SMALL_CACHE
from tests.support.models import FLOAT32

pytestmark = [pytest.mark.vllm, pytest.mark.anyio]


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
