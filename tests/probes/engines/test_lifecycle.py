"""Starting, running without a tap, and ending."""

import asyncio
import logging
import multiprocessing
import threading
from time import sleep

import pytest

from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.engines.base import Sampling
from checkengine_probes.model.checkpoint import Checkpoint, find_checkpoint
from checkengine_probes.system.errors import EngineError
from tests.probes.engines.rig import CRAMPED, SMALL_CACHE, collect, random_ids, tokens_of

pytestmark = pytest.mark.anyio


async def test_an_engine_without_a_tap_from_start_to_death(tiny, engine_name, qwen_model):
    threads = set()

    class Watched(Checkpoint):
        def __getattribute__(self, name):
            threads.add(threading.current_thread())
            return super().__getattribute__(name)

    arguments = CRAMPED | SMALL_CACHE | {"enforce_eager": True} if engine_name == "vllm" else {}
    options = EngineOptions(engine_name, "float32", arguments=arguments)
    others = set(multiprocessing.active_children())
    engine = await open_engine(Watched(qwen_model, find_checkpoint(qwen_model).path), None, options)
    try:
        assert threads
        assert threading.current_thread() not in threads  # so the event loop ran meanwhile

        prompt = random_ids(10, seed=60)
        expected = tokens_of(await collect(tiny.engine, prompt, 6))
        assert await collect(engine, prompt, 6) == [(token, None) for token in expected]
        stopped = await collect(engine, prompt, 6, stop_ids=frozenset([expected[3]]))
        assert tokens_of(stopped) == expected[:3]
        with pytest.raises(ValueError, match="needs a tap"):
            await engine.project(prompt, 1)

        running = engine.generate(prompt, Sampling(1000))
        await anext(running)
        assert engine.failure is None
        if engine_name == "vllm":
            [process] = set(multiprocessing.active_children()) - others
            process.kill()
        else:
            engine.model = None
        with pytest.raises(EngineError):
            [_ async for _ in running]
        with pytest.raises(EngineError, match="died"):
            await asyncio.wait_for(collect(engine, prompt, 1), 60)
        assert "died" in engine.failure
    finally:
        await engine.close()


async def test_closing_fails_what_is_in_flight_and_logs_no_error(
    open_rig, engine_name, monkeypatch, caplog
):
    engine = (await open_rig(engine_name, "small-bf16", last_use=True)).engine
    if engine_name == "vllm":
        monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
        # vLLM closes its sockets and then cancels their reader. Let the reader notice first.
        monkeypatch.setattr("vllm.v1.engine.async_llm.cancel_task_threadsafe", lambda _: sleep(0.5))
    running = engine.generate(random_ids(10, seed=61), Sampling(1000))
    await anext(running)
    await engine.close()
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []
    with pytest.raises(EngineError, match="closed"):
        [_ async for _ in running]
    with pytest.raises(EngineError, match="closed"):
        await engine.project([1, 2], 1)
