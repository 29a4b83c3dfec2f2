"""The engine interface over vLLM's `AsyncLLM`."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import numpy as np
from vllm.exceptions import GracefulHTTPError, VLLMClientError, VLLMError
from vllm.inputs import tokens_input
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from checkengine_probes.chat.render import Chat
from checkengine_probes.chat.splitter import THINK_OPEN
from checkengine_probes.engines import EngineOptions
from checkengine_probes.engines.base import Sampling, Step, Tap
from checkengine_probes.engines.checks import check_ids
from checkengine_probes.engines.vllm.sampling import sampling_params
from checkengine_probes.engines.vllm.settings import build_config, step_tokens
from checkengine_probes.engines.vllm.tap import TAP_KEY
from checkengine_probes.engines.vllm.tap.transport import receive_rows
from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.model.residuals import Rows
from checkengine_probes.system.errors import BadRequest, CheckEngineError, EngineError


class VllmEngine:
    """Construct it off the event loop, which takes minutes, then `connect` it on the loop."""

    follows_json_schema = True
    differentiable_model = None

    def __init__(self, checkpoint: Checkpoint, tap: Tap | None, options: EngineOptions) -> None:
        self._think_id = _think_id(checkpoint)
        try:
            config = build_config(checkpoint, tap, options, reasons=self._think_id is not None)
            self.llm = AsyncLLM.from_vllm_config(
                config, disable_log_stats=options.arguments.get("disable_log_stats", True)
            )
        except (ValueError, TypeError, RuntimeError, AssertionError, VLLMError) as error:
            raise CheckEngineError(f"vLLM cannot start {checkpoint.name}: {error}") from error
        self.context_length: int = config.model_config.max_model_len
        self.max_step_tokens = step_tokens(config)
        self.num_cached_tokens = 0
        self._vocab_size: int = config.model_config.get_vocab_size()
        self._weight = tap.weight if tap else None
        self._inboxes: dict[str, bytearray] = {}
        self._closed = False

    async def connect(self) -> None:
        if self._weight is not None:
            num_layers, _, num_projections = shape = list(self._weight.shape)
            self._row = np.dtype((np.float32, (num_layers, num_projections)))
            receive_rows(self.llm, self._inboxes)
            data = self._weight.detach().float().cpu().numpy().tobytes()
            await self.llm.collective_rpc("set_tap_weight", args=(data, shape))

    @property
    def failure(self) -> str | None:
        if self._closed:
            return "the engine was closed"
        return "the engine died: see vLLM's log" if self.llm.errored else None

    async def generate(
        self, ids: Sequence[int], sampling: Sampling, tenant: str = ""
    ) -> AsyncGenerator[Step, None]:
        # A token passes through the model only in the step that samples its successor. So one
        # more is sampled than was asked for, and each waits a step for its row.
        lag = self._weight is not None
        longer = replace(sampling, max_tokens=sampling.max_tokens + lag)
        held = None
        async with aclosing(self._run(ids, longer, tenant)) as outputs:
            async for completion, inbox in outputs:
                tokens = completion.token_ids
                rows = self._take(inbox, len(tokens)) if lag else None
                for index, token in enumerate(tokens):
                    if rows is not None and held is not None:
                        yield Step(held, rows[index])
                    elif rows is None and token not in sampling.stop_ids:
                        yield Step(token, None)
                    held = token

    async def project(self, ids: Sequence[int], start: int, tenant: str = "") -> Rows:
        if self._weight is None or not 0 <= start < len(ids):
            raise ValueError("project needs a tap and at least one token to read")
        # A cached token never passes through the model, and so would have no row.
        _, inbox = await self._prefill(
            ids, tenant, skip_reading_prefix_cache=True, extra_args={TAP_KEY: start}
        )
        return self._take(inbox, len(ids) - start)

    async def next_logprobs(self, ids: Sequence[int], candidates: Sequence[int]) -> list[float]:
        check_ids(candidates, self._vocab_size, "candidates")
        distinct = list(set(candidates))
        found: dict[int, float] = {}
        for first in range(0, len(distinct), MAX_LOGPROB_TOKEN_IDS):
            some = distinct[first : first + MAX_LOGPROB_TOKEN_IDS]
            completion, _ = await self._prefill(ids, logprob_token_ids=some)
            found |= {token: completion.logprobs[0][token].logprob for token in some}
        return [found[token] for token in candidates]

    async def close(self) -> None:
        self._closed = True
        if llm := vars(self).pop("llm", None):  # its finaliser fails if left until Python exits
            if llm.output_handler:  # or it might see the sockets close, and log that as a death
                llm.output_handler.cancel()
            llm.output_processor.propagate_error(EngineDeadError())
            await asyncio.to_thread(llm.shutdown)

    async def _prefill(
        self, ids: Sequence[int], tenant: str = "", **more: Any
    ) -> tuple[Any, bytearray]:
        [only] = [output async for output in self._run(ids, Sampling(1), tenant, **more)]
        return only

    async def _run(
        self, ids: Sequence[int], sampling: Sampling, tenant: str, **more: Any
    ) -> AsyncGenerator[tuple[Any, bytearray], None]:
        """vLLM's completions, each with the rows that have arrived and not been taken."""
        if self.failure:
            raise EngineError(self.failure)
        check_ids(ids, self._vocab_size)
        name = uuid.uuid4().hex
        inbox = self._inboxes[name] = bytearray()
        try:
            outputs = self.llm.generate(
                tokens_input(list(ids), cache_salt=tenant or None),
                sampling_params(sampling, self._vocab_size, **more),
                name,
                reasoning_ended=self._think_id not in ids[-2:],  # a newline may follow the tag
            )
            counted = False
            async with aclosing(outputs):  # closing it aborts the request
                async for output in outputs:
                    if not counted:
                        self.num_cached_tokens += output.num_cached_tokens or 0
                        counted = True
                    _check_finish(output.outputs[0].finish_reason, sampling)
                    yield output.outputs[0], inbox
        except VLLMClientError as error:
            raise BadRequest(_field_of(error, sampling), str(error)) from error
        except GracefulHTTPError as error:
            raise EngineError(f"vLLM refused the request: {error}") from error
        except VLLMError as error:
            cause = type(error.__cause__ or error).__name__  # the text could quote the prompt
            raise EngineError(self.failure or f"vLLM failed: {cause}") from error
        finally:
            del self._inboxes[name]

    def _take(self, inbox: bytearray, count: int) -> Rows:
        size = count * self._row.itemsize
        if len(inbox) < size:
            raise EngineError("the tap gave no row for some tokens")
        rows: Rows = np.frombuffer(inbox[:size], dtype=self._row)
        del inbox[:size]
        return rows


def _think_id(checkpoint: Checkpoint) -> int | None:
    """The token that opens a model's reasoning, if it has one."""
    chat = Chat(checkpoint)
    tag = chat.encode_markers(THINK_OPEN)
    return tag[0] if chat.reasons and len(tag) == 1 else None


def _check_finish(reason: str | None, sampling: Sampling) -> None:
    if reason == "error" and sampling.json_schema is not None:
        raise BadRequest("response_format", "vLLM cannot compile or satisfy this schema")
    if reason not in (None, "stop", "length"):
        raise EngineError(f"vLLM ended the request: {reason}")


def _field_of(error: Exception, sampling: Sampling) -> str:
    named = str(getattr(error, "parameter", None) or str(error).partition(" ")[0])
    if named in vars(sampling):
        return named
    return "messages" if sampling.json_schema is None else "response_format"
