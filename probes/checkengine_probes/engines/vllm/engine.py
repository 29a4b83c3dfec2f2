"""The engine interface over vLLM's `AsyncLLM`."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import GracefulHTTPError, VLLMClientError, VLLMError
from vllm.inputs import tokens_input
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from checkengine_probes.engines.base import Sampling, Step, Tap
from checkengine_probes.engines.checks import check_ids
from checkengine_probes.engines.vllm.sampling import sampling_params
from checkengine_probes.engines.vllm.settings import build_config, step_tokens
from checkengine_probes.engines.vllm.tap import TAP_KEY, Order, row_shape
from checkengine_probes.engines.vllm.tap.transport import receive_rows, send_order
from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.model.residuals import Rows
from checkengine_probes.system.errors import BadRequest, CheckEngineError, EngineError

_NO_ROW = "the tap gave no row for some tokens"


class VllmEngine:
    """Make one with `start`."""

    differentiable_model = None

    def __init__(self, checkpoint: Checkpoint, tap: Tap | None, arguments: AsyncEngineArgs) -> None:
        self._scratch = TemporaryDirectory(prefix="checkengine-")
        try:
            config = build_config(checkpoint, tap, arguments, Path(self._scratch.name))
            self.llm = AsyncLLM.from_vllm_config(
                config,
                enable_log_requests=arguments.enable_log_requests,
                aggregate_engine_logging=arguments.aggregate_engine_logging,
                disable_log_stats=arguments.disable_log_stats,
            )
        except (ValueError, TypeError, RuntimeError, AssertionError, VLLMError) as error:
            raise CheckEngineError(f"vLLM cannot start {checkpoint.name}: {error}") from error
        self.context_length: int = config.model_config.max_model_len
        self.dtype = str(config.model_config.dtype).removeprefix("torch.")
        self.max_step_tokens = step_tokens(config)
        self.num_cached_tokens = 0
        self._vocab_size: int = config.model_config.get_vocab_size()
        self._takes_grammars = config.structured_outputs_config.backend == "guidance"
        self._tap = tap
        shape = row_shape(config.additional_config[TAP_KEY]) if tap else (1, 1)
        self._row: np.dtype[Any] = np.dtype((np.float32, shape))
        self._select: Callable[[Rows], Rows] = lambda rows: rows
        self._adapter: Any = None
        self._inboxes: dict[str, bytearray] = {}
        self._closed = False

    @classmethod
    async def start(
        cls, checkpoint: Checkpoint, tap: Tap | None, arguments: AsyncEngineArgs
    ) -> Self:
        """Start vLLM in a process of its own, which takes minutes, without blocking the loop."""
        engine = await asyncio.to_thread(cls, checkpoint, tap, arguments)
        try:
            await engine._connect()
        except BaseException:
            await engine.close()
            raise
        return engine

    async def _connect(self) -> None:
        receive_rows(self.llm, self._inboxes)
        if self._tap and (weight := self._tap.weight) is not None:
            data = weight.detach().float().cpu().numpy().tobytes()
            await self.llm.collective_rpc("set_tap_weight", args=(data, list(weight.shape)))

    def view(self, select: Callable[[Rows], Rows], adapter: Any = None) -> Self:
        """The same engine through a LoRA adapter, giving a part of each row."""
        view = copy(self)
        view._select, view._adapter = select, adapter
        return view

    @property
    def failure(self) -> str | None:
        if self._closed:
            return "the engine was closed"
        return "the engine died: see vLLM's log" if self.llm.errored else None

    async def generate(
        self, ids: Sequence[int], sampling: Sampling, tenant: str = ""
    ) -> AsyncGenerator[Step]:
        outputs = self._run(ids, sampling, Order(tenant=tenant, start=None))
        async with aclosing(outputs):
            async for output, rows in outputs:
                for index, token in enumerate(output.outputs[0].token_ids):
                    if token in sampling.stop_ids:
                        break
                    if self._tap and index >= len(rows):
                        raise EngineError(_NO_ROW)
                    yield Step(token, rows[index] if self._tap else None)

    async def project(
        self, ids: Sequence[int], start: int, tenant: str = "", depth: int | None = None
    ) -> Rows:
        _, rows = await self._read(ids, start, tenant)
        return rows[:, : self._tap.count_within(depth)] if self._tap else rows

    async def project_and_rate(self, ids: Sequence[int], start: int) -> tuple[Rows, list[float]]:
        if start < 1:
            raise ValueError("rating needs a token before `start`")
        output, rows = await self._read(ids, start, "", prompt_logprobs=0)
        return rows, [output.prompt_logprobs[at][ids[at]].logprob for at in range(start, len(ids))]

    async def next_logprobs(self, ids: Sequence[int], candidates: Sequence[int]) -> list[float]:
        check_ids(candidates, self._vocab_size, "candidates")
        distinct = list(set(candidates))
        found: dict[int, float] = {}
        for first in range(0, len(distinct), MAX_LOGPROB_TOKEN_IDS):
            some = distinct[first : first + MAX_LOGPROB_TOKEN_IDS]
            output, _ = await self._prefill(ids, len(ids), "", logprob_token_ids=some)
            found |= {token: output.outputs[0].logprobs[0][token].logprob for token in some}
        return [found[token] for token in candidates]

    async def close(self) -> None:
        self._closed = True
        if llm := vars(self).pop("llm", None):  # its finaliser fails if left until Python exits
            if llm.output_handler:  # or it might see the sockets close, and log that as a death
                llm.output_handler.cancel()
            llm.output_processor.propagate_error(EngineDeadError())
            await asyncio.to_thread(llm.shutdown)
            self._scratch.cleanup()

    async def tapped(
        self, prompt: Any, params: Any, order: Order, name: str = "", **options: Any
    ) -> AsyncGenerator[tuple[Any, Rows]]:
        """`AsyncLLM.generate` for one choice, in deltas, each with the rows that it ordered.

        A stop token has no row. Closing aborts.
        """
        name = f"{name}-{uuid.uuid4().hex}"
        send_order(params, order)
        # A salt of the caller's own divides the tenant's cache further.
        if any(salts := (order["tenant"], prompt.get("cache_salt"))):
            prompt = {**prompt, "cache_salt": repr(salts)}
        inbox = self._inboxes[name] = bytearray()
        try:
            async with aclosing(self.llm.generate(prompt, params, name, **options)) as outputs:
                async for output in outputs:
                    size = len(inbox)
                    if order["start"] is None:
                        size = len(output.outputs[0].token_ids) * self._row.itemsize
                    rows: Rows = np.frombuffer(inbox[:size], dtype=self._row)
                    del inbox[:size]
                    yield output, self._select(rows)
        finally:
            del self._inboxes[name]

    async def _read(
        self, ids: Sequence[int], start: int, tenant: str, **more: Any
    ) -> tuple[Any, Rows]:
        if self._tap is None or not 0 <= start < len(ids):
            raise ValueError("reading needs a tap and at least one token to read")
        output, rows = await self._prefill(ids, start, tenant, **more)
        if len(rows) < (count := len(ids) - start):
            raise EngineError(_NO_ROW)
        return output, rows[:count]  # under speculation, vLLM may pad a step with drafts

    async def _prefill(
        self, ids: Sequence[int], start: int, tenant: str, **more: Any
    ) -> tuple[Any, Rows]:
        outputs = self._run(ids, Sampling(1), Order(tenant=tenant, start=start), **more)
        [only] = [output async for output in outputs]
        return only

    async def _run(
        self, ids: Sequence[int], sampling: Sampling, order: Order, **more: Any
    ) -> AsyncGenerator[tuple[Any, Rows]]:
        if self.failure:
            raise EngineError(self.failure)
        check_ids(ids, self._vocab_size)
        if sampling.grammar is not None and not self._takes_grammars:
            # vLLM keeps the backend of its first grammar for all that follow.
            raise BadRequest("response_format", "is enforced by vLLM's own routes on this server")
        with self._in_our_terms(sampling):
            params = sampling_params(sampling, self._vocab_size, **more)
            options = {"lora_request": self._adapter, "reasoning_ended": True}
            counted = False
            outputs = self.tapped(tokens_input(list(ids)), params, order, **options)
            async with aclosing(outputs):
                async for output, rows in outputs:
                    if not counted:
                        self.num_cached_tokens += output.num_cached_tokens or 0
                        counted = True
                    _check_finish(output.outputs[0].finish_reason, sampling)
                    yield output, rows

    @contextmanager
    def _in_our_terms(self, sampling: Sampling) -> Iterator[None]:
        try:
            yield
        except VLLMClientError as error:
            raise BadRequest(_field_of(error, sampling), str(error)) from error
        except GracefulHTTPError as error:
            raise EngineError(f"vLLM refused the request: {error}") from error
        except VLLMError as error:
            cause = type(error.__cause__ or error).__name__  # the text could quote the prompt
            raise EngineError(self.failure or f"vLLM failed: {cause}") from error


def _check_finish(reason: str | None, sampling: Sampling) -> None:
    if reason == "error" and sampling.grammar is not None:
        raise BadRequest("response_format", "vLLM cannot compile or satisfy this grammar")
    if reason not in (None, "stop", "length"):
        raise EngineError(f"vLLM ended the request: {reason}")


def _field_of(error: Exception, sampling: Sampling) -> str:
    named = str(getattr(error, "parameter", None) or str(error).partition(" ")[0])
    if named in vars(sampling):
        return named
    return "messages" if sampling.grammar is None else "response_format"
