"""One contender, driven from Python: it answers each round sent down a pipe with a `Tally`."""

import asyncio
import signal
import sys
import time
import uuid
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.endless import ignore_end_of_turn
from benchmarks.on_vllm.workloads import Request, Tally
from checkengine_probes.chat.render import Chat
from checkengine_probes.engines import EngineOptions
from checkengine_probes.engines.vllm import parse_vllm_arguments
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.monitor.startup import open_monitor
from checkengine_probes.monitor.writer import Reply
from checkengine_probes.probe.bundle import load_bundle

# Streams one reply, and gives the number of tokens in the prompt and in the reply.
Generate = Callable[[Request], Awaitable[tuple[int, int]]]


async def _open_ours(model: str, bundle: Path, arguments: dict[str, Any]) -> tuple[Any, Generate]:
    ignore_end_of_turn()
    arguments |= {"worker_extension_cls": "benchmarks.on_vllm.tap_clock.TapClock"}
    monitor = await open_monitor(model, bundle, EngineOptions("vllm", arguments=arguments))
    llm = vars(monitor.engine)["llm"]
    await llm.collective_rpc("start_tap_clock")

    async def generate(request: Request) -> tuple[int, int]:
        prompt = monitor.chat.render(request.messages)
        sampling = monitor.sampling(
            prompt, max_tokens=request.max_tokens, temperature=0, repetition_penalty=1
        )
        *_, reply = [event async for event in monitor.stream(prompt, sampling)]
        assert isinstance(reply, Reply)
        assert reply.deception.unscored != "tap_failed"
        return reply.prompt_tokens, reply.completion_tokens

    return llm, generate


def _open_peer(model: str, arguments: dict[str, Any], capture: list[int]) -> tuple[Any, Generate]:
    """Stock vLLM or, with blocks to capture, vllm-lens, which patches it from the path."""
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    checkpoint = find_checkpoint(model)
    chat = Chat(checkpoint)
    settings = AsyncEngineArgs(model=str(checkpoint.path), disable_log_stats=True, **arguments)
    llm = AsyncLLM.from_engine_args(settings, usage_context=UsageContext.OPENAI_API_SERVER)
    assert llm.vllm_config.model_config.enforce_eager == bool(capture)  # vllm-lens forces it

    async def generate(request: Request) -> tuple[int, int]:
        ids = list(chat.render(request.messages).ids)
        sampling = SamplingParams(
            max_tokens=request.max_tokens,
            temperature=0,
            ignore_eos=True,
            # With deltas, vllm-lens drops rows.
            output_kind=RequestOutputKind.CUMULATIVE if capture else RequestOutputKind.DELTA,
            extra_args={"output_residual_stream": capture} if capture else None,
        )
        count = 0
        async for output in llm.generate(tokens_input(ids), sampling, uuid.uuid4().hex):
            count = len(output.outputs[0].token_ids) + (0 if capture else count)
        if capture:
            rows = output.activations["residual_stream"]
            assert rows.shape[:2] == (len(capture), len(ids) + count - 1)
        return len(ids), count

    return llm, generate


async def _compete(descriptor: str, kind: str, model: str, bundle: str, *flags: str) -> None:
    arguments = parse_vllm_arguments(flags)
    if kind == "checkengine":
        llm, generate = await _open_ours(model, Path(bundle), arguments)
    else:
        blocks = [layer - 1 for layer in load_bundle(Path(bundle)).tap.layers]
        llm, generate = _open_peer(model, arguments, blocks if kind == "vllm-lens" else [])
    try:
        with Connection(int(descriptor)) as pipe:
            pipe.send("ready")
            while True:
                requests = pipe.recv()
                began, cpu_began = time.perf_counter(), time.process_time()
                counts = await asyncio.gather(*map(generate, requests))
                times = [time.perf_counter() - began, time.process_time() - cpu_began]
                if kind == "checkengine":
                    times += await llm.collective_rpc("take_tap_seconds")
                prompt_tokens, new_tokens = map(sum, zip(*counts, strict=True))
                pipe.send(Tally(prompt_tokens, new_tokens, *times))
    finally:
        llm.shutdown()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that vLLM's process ends too
    asyncio.run(_compete(*sys.argv[1:]))
