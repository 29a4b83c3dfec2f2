"""Projects the residual stream inside vLLM's worker, so that only scalars leave a served model.

Each step evicts this code from the processor's caches, after which a torch call of any size
takes tens of microseconds. So there are as few as possible.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.outputs import AsyncModelRunnerOutput

from checkengine_probes.engines.vllm.tap import TAP_KEY, Layout, row_shape
from checkengine_probes.engines.vllm.tap.lifetime import exit_with_parent
from checkengine_probes.model.residuals import Rows

if _ON_CPU := current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker


class TapWorker(Worker):  # type: ignore[misc]
    _tapped = False
    _weight: torch.Tensor | None = None

    def load_model(self, **options: Any) -> None:
        exit_with_parent()
        super().load_model(**options)
        if layout := self.vllm_config.additional_config.get(TAP_KEY):
            self._install(layout)

    def set_tap_weight(self, data: bytes, shape: list[int]) -> None:
        """In place, since captured CUDA graphs hold the address."""
        assert self._weight is not None
        by_layer = torch.frombuffer(bytearray(data), dtype=torch.float32).view(shape)
        self._weight.copy_(torch.block_diag(*by_layer))

    def project(self, streams: list[torch.Tensor]) -> None:
        """Fixed addresses and no wait for the device, so a CUDA graph can replay it."""
        joined = torch.cat(streams, dim=1)
        rows = self._rows[: joined.shape[0]]
        if self._weight is None:
            rows.copy_(joined)
        else:
            torch.mm(joined.float(), self._weight, out=rows)

    def execute_model(self, scheduler_output: Any) -> Any:
        output = super().execute_model(scheduler_output)
        if self._tapped:
            rows = self._step_rows(scheduler_output.total_num_scheduled_tokens)
            self._add_rows = partial(_add_rows, scheduler_output, rows)
        return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        withheld = self._withhold_seeds()
        output = super().sample_tokens(grammar_output)
        if withheld:
            self.model_runner.input_batch.generators.update(withheld)
        if output is None or not self._tapped:
            return output
        if isinstance(output, AsyncModelRunnerOutput):
            return _Pending(output, self._add_rows)
        return self._add_rows(output)

    def _install(self, layout: Layout) -> None:
        floats = {"dtype": torch.float32, "device": self.device}
        num_layers, columns = row_shape(layout)
        if layout["num_projections"]:
            # The weights come later, so that they stay out of the compile cache's key. Until
            # then every score is NaN, which no caller takes for a verdict.
            shape = num_layers * layout["width"], num_layers * columns
            self._weight = torch.full(shape, torch.nan, **floats)
        capacity = self.vllm_config.scheduler_config.max_num_batched_tokens
        self._rows = torch.empty(capacity, num_layers * columns, **floats)
        if _ON_CPU:
            self._rows_on_host: Rows = self._rows.numpy()
        model = self.model_runner.get_model()
        # These are outputs of the compiled graph, and so survive where a hook would not.
        model.set_aux_hidden_state_layers(tuple(layout["layers"]))
        inner = model.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            hidden, streams = inner(*args, **kwargs)
            self.project(streams)
            return hidden

        model.forward = forward
        self._tapped = True

    def _step_rows(self, count: int) -> Rows | torch.Tensor:
        """From a GPU the copy is only queued: it may be read once the step's tokens have arrived.

        It is ahead of sampling, and of the next step, which overwrites the buffer. Whole streams
        are too large to copy unasked, so they stay where they are and steps do not overlap.
        """
        if self._weight is None:
            return self._rows
        if _ON_CPU:
            return self._rows_on_host[:count].copy()
        return self._rows[:count].to("cpu", non_blocking=True).numpy()

    def _withhold_seeds(self) -> dict[int, torch.Generator]:
        """vLLM draws a token after every chunk of a prompt, then rewinds the request's generator.

        A CPU generator cannot rewind, which would end the engine. So it is never drawn from.
        """
        if not _ON_CPU or self.use_v2_model_runner:
            return {}
        generators = self.model_runner.input_batch.generators
        mid_prompt = self.model_runner.discard_request_mask.np
        return {index: generators.pop(index) for index in list(generators) if mid_prompt[index]}


def _add_rows(step: Any, rows: Rows | torch.Tensor, output: Any) -> Any:
    """Adds `tap_rows`: the bytes of the rows that each request wants from this step."""
    counts = getattr(step, "tap_counts", {})  # vLLM warms up with steps of its own making
    output.tap_rows, end = {}, 0
    for name in output.req_ids:
        end += step.num_scheduled_tokens[name]
        wanted = rows[end - counts.get(name, 1) : end]
        on_host = wanted.cpu().numpy() if isinstance(wanted, torch.Tensor) else wanted
        output.tap_rows[name] = on_host.tobytes()
    return output


class _Pending(AsyncModelRunnerOutput):  # type: ignore[misc]
    """A step still on the device."""

    def __init__(self, output: Any, complete: Callable[[Any], Any]) -> None:
        self._output, self._complete = output, complete

    def get_output(self) -> Any:
        return self._complete(self._output.get_output())
