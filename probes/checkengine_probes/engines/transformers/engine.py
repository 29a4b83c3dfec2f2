"""Runs the model on a thread of its own, and hands results to the event loop."""

import asyncio
import atexit
import logging
import queue
import random
import threading
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from checkengine_probes.engines import EngineOptions
from checkengine_probes.engines.base import Sampling, Step, Tap
from checkengine_probes.engines.checks import check_ids
from checkengine_probes.engines.transformers.attention import is_packed, use_packed_attention
from checkengine_probes.engines.transformers.blocks import shorten_blocks
from checkengine_probes.engines.transformers.cpu.allocator import keep_freed_memory
from checkengine_probes.engines.transformers.cpu.int8 import quantise
from checkengine_probes.engines.transformers.cpu.prepack import PackedLinear, prepack
from checkengine_probes.engines.transformers.matcher import Grammars
from checkengine_probes.engines.transformers.plain import use_plain_attention
from checkengine_probes.engines.transformers.request import Batch, Request
from checkengine_probes.engines.transformers.scheduler import Scheduler
from checkengine_probes.engines.transformers.step import run_step
from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.model.load import INT8, load_model
from checkengine_probes.model.residuals import Rows
from checkengine_probes.system.errors import CheckEngineError, EngineError
from checkengine_probes.system.memory import available_bytes, is_out_of_memory

logger = logging.getLogger(__name__)

DEFAULT_BATCH_SIZE = 64
_HOST_PREFIX_BYTES = 256 * 2**20
_UNSTATED_CONTEXT = 2048  # as in vLLM
_CLOSED = "the engine was closed"


class TransformersEngine:
    def __init__(
        self,
        model: PreTrainedModel,
        tap: Tap | None,
        max_batch_size: int = DEFAULT_BATCH_SIZE,
        grammars: Grammars | None = None,
        int8: bool = False,
    ) -> None:
        adapt(model, int8)
        config = model.config.get_text_config()
        self.model = model
        self.dtype = INT8 if int8 else str(model.dtype).removeprefix("torch.")
        self.context_length: int = _context_length(config)
        self.failure: str | None = None
        self.scheduler = _scheduler_for(model, max_batch_size)
        self._grammars = grammars
        self._num_layers: int = config.num_hidden_layers
        self._vocab_size: int = config.vocab_size
        if tap and tap.weight is not None:
            tap = Tap(tap.layers, tap.weight.to(model.device))
        self._tap = tap
        self._inbox: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()
        atexit.register(self._stop)  # Python aborts if it exits while a thread is inside torch

    @property
    def differentiable_model(self) -> PreTrainedModel:
        return self.model

    @property
    def max_step_tokens(self) -> int:
        return self.scheduler.max_step_tokens

    @property
    def num_cached_tokens(self) -> int:
        return self.scheduler.num_cached_tokens

    async def generate(
        self, ids: Sequence[int], sampling: Sampling, tenant: str = ""
    ) -> AsyncGenerator[Step]:
        work = {"tenant": tenant, "sampling": sampling, "rng": random.Random(sampling.seed)}
        if sampling.grammar is not None:
            if self._grammars is None:
                raise ValueError("a grammar needs an engine that was opened from a checkpoint")
            work["matcher"] = await asyncio.to_thread(self._grammars.compile, sampling.grammar)
        async with aclosing(self._submit(ids, len(ids), self._num_layers, **work)) as steps:
            async for step in steps:
                yield step

    async def project(
        self, ids: Sequence[int], start: int, tenant: str = "", depth: int | None = None
    ) -> Rows:
        if self._tap is None or not 0 <= start < len(ids):
            raise ValueError("project needs a tap and at least one token to read")
        depth = depth or self._tap.layers[-1]
        rows: Rows = await _only(self._submit(ids, start, depth, tenant=tenant))
        return rows

    async def project_and_rate(self, ids: Sequence[int], start: int) -> tuple[Rows, list[float]]:
        if self._tap is None or not 0 < start < len(ids):
            raise ValueError("rating needs a tap, and a token before and after `start`")
        logprobs: list[float] = []
        rows = await _only(self._submit(ids, start - 1, self._num_layers, logprobs=logprobs))
        return rows[1:], logprobs

    async def next_logprobs(self, ids: Sequence[int], candidates: Sequence[int]) -> list[float]:
        check_ids(candidates, self._vocab_size, "candidates")
        return list(
            await _only(self._submit(ids, len(ids), self._num_layers, candidates=candidates))
        )

    async def close(self) -> None:
        self.failure = self.failure or _CLOSED
        await asyncio.to_thread(self._stop)
        atexit.unregister(self._stop)
        self.scheduler.recent.clear()
        vars(self).pop("model", None)

    def _stop(self) -> None:
        self.failure = self.failure or _CLOSED
        self._inbox.put(None)
        self._thread.join()

    async def _submit(
        self, ids: Sequence[int], start: int, depth: int, **work: Any
    ) -> AsyncGenerator[Any]:
        check_ids(ids, self._vocab_size)
        loop = asyncio.get_running_loop()
        results: asyncio.Queue[object] = asyncio.Queue()

        def deliver(result: object) -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(results.put_nowait, result)

        request = Request(list(ids), start, depth, deliver, **work)
        self._inbox.put(request)
        try:
            if self.failure:  # checked after queueing, so that a dying thread misses no request
                raise EngineError(self.failure)
            while (result := await results.get()) is not None:
                if isinstance(result, CheckEngineError):
                    raise result
                yield result
        finally:
            request.done = True

    def _run(self) -> None:
        scheduler = self.scheduler
        try:
            while not self.failure:
                self._receive()
                if batch := scheduler.schedule():
                    self._run_batch(batch)
                elif not self.failure and (request := self._inbox.get()):
                    scheduler.waiting.append(request)
        except Exception as error:
            logger.exception("The engine died")
            self.failure = f"the engine died: {type(error).__name__}"
        self._receive()
        _fail([*scheduler.running, *scheduler.waiting], str(self.failure))
        scheduler.running.clear()
        scheduler.waiting.clear()

    def _receive(self) -> None:
        while not self._inbox.empty():
            if request := self._inbox.get():
                self.scheduler.waiting.append(request)

    def _run_batch(self, batch: Batch) -> None:
        for part in [batch] if self.scheduler.packed else ([one] for one in batch):
            try:
                run_step(self.model, self._tap, part)
            except Exception as error:
                self._recover([request for request, _ in part], error)
                return

    def _recover(self, requests: list[Request], error: Exception) -> None:
        if not self.scheduler.packed:
            requests[0].drop_cache()  # some of its layers have moved on
        if is_out_of_memory(error):
            if not self.scheduler.shrink():
                _fail(requests, "the request does not fit in the device's memory")
            return
        logger.error("A step failed", exc_info=error)
        # If even one token cannot pass, the fault is the engine's and not a request's.
        trial = Request([0], 1, self._num_layers, lambda _: None, candidates=[0])
        run_step(self.model, None, [(trial, 1)])
        _fail(requests, f"a step failed: {type(error).__name__}")


def adapt(model: PreTrainedModel, int8: bool) -> None:
    """Put the model on the fastest path that is right for it."""
    use_packed_attention(model)
    if int8:
        quantise(model)
    if not is_packed(model):
        use_plain_attention(model)
    elif model.device.type == "cpu":
        if not int8:
            prepack(model)
        shorten_blocks(model)
    if model.device.type == "cpu":
        keep_freed_memory()


def _scheduler_for(model: PreTrainedModel, max_batch_size: int) -> Scheduler:
    on_cpu, cache_bytes = model.device.type == "cpu", _free_bytes(model.device) // 2
    # On a CPU, a few rows cost about as much as one only if the weights are prepacked.
    rows_are_cheap = not on_cpu or any(isinstance(m, PackedLinear) for m in model.modules())
    return Scheduler(
        max_batch_size,
        # A step of prompt tokens delays every running reply, and a CPU takes long over one.
        max_step_tokens=256 if on_cpu else 2048,
        max_cache_bytes=cache_bytes,
        max_extra_bytes=cache_bytes if model.device.type == "cuda" else _HOST_PREFIX_BYTES,
        packed=is_packed(model),
        speculates=is_packed(model) and rows_are_cheap,
    )


def _context_length(config: PreTrainedConfig) -> int:
    """LongRoPE changes frequencies for a whole step once any request in it passes a length."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return int(getattr(config, "max_position_embeddings", None) or _UNSTATED_CONTEXT)


def _fail(requests: list[Request], reason: str) -> None:
    for request in requests:
        request.drop_cache()
        request.finish(EngineError(reason))


async def _only(results: AsyncGenerator[Any]) -> Any:
    async with aclosing(results):
        return await anext(results)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return min(available_bytes(), 16 * 2**30)


async def open_transformers(
    checkpoint: Checkpoint, tap: Tap | None, options: EngineOptions
) -> TransformersEngine:
    if options.arguments:
        raise CheckEngineError(f"{', '.join(options.arguments)}: only for --engine vllm.")

    def load() -> TransformersEngine:
        model = load_model(checkpoint, options.device, options.dtype)
        batch_size = options.max_batch_size or DEFAULT_BATCH_SIZE
        return TransformersEngine(
            model, tap, batch_size, Grammars(checkpoint), options.dtype == INT8
        )

    return await asyncio.to_thread(load)
