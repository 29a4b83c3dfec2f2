"""Gives each request the rows that it ordered: its reply's, or its prompt's."""

from copy import copy
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

from checkengine_probes.engines.vllm.tap import TAP_KEY, row_bytes
from checkengine_probes.engines.vllm.tap.fairness import FairScheduler
from checkengine_probes.engines.vllm.tap.lifetime import exit_with_parent
from checkengine_probes.engines.vllm.tap.transport import order_of, send_rows


@dataclass
class _Replying:
    """A step's result, which waits for the row of its last token."""

    held: Any = None
    rows: bytes = b""


@dataclass
class _Reading:
    position: int  # of the next prompt token whose row is wanted


class TapScheduler(FairScheduler):
    """A token passes through the model only in the step that samples its successor.

    So each step's tokens wait for the next, and a reply runs one token past its limit. That token
    is dropped here, and the rest of vLLM never counts it. A request's state is its `tap`
    attribute, and so ends with it.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._row_bytes = row_bytes(self.vllm_config.additional_config[TAP_KEY])

    def add_request(self, request: Any) -> None:
        match order_of(request):
            case {"start": None}:
                request.tap = _Replying()
                request.max_tokens += 1
                request.sampling_params.max_tokens = request.max_tokens
            case {"start": int(start)}:
                request.tap = _Reading(start)
            case _:
                request.tap = None
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        """Adds `tap_counts`: how many of its last rows a request wants, where that is not one."""
        step = super().schedule(*args, **kwargs)
        drafts = step.scheduled_spec_decode_tokens
        step.tap_counts = {name: 1 + len(tokens) for name, tokens in drafts.items()}
        step.tap_readers = {}
        for name, size in step.num_scheduled_tokens.items():
            request = self.requests[name]
            if isinstance(reading := request.tap, _Reading):
                # After preemption, the tokens before `position` pass a second time.
                unread = max(0, request.num_computed_tokens - reading.position)
                reading.position += unread
                step.tap_counts[name] = min(size, unread)
                step.tap_readers[name] = request.client_index
        return step

    def update_from_output(self, step: Any, output: Any) -> Any:
        # The update frees requests, and one that was aborted meanwhile is gone already.
        requests = {name: self.requests.get(name) for name in step.num_scheduled_tokens}
        results = super().update_from_output(step, output)
        for batch in results.values():
            ready = []
            for result in batch.outputs:
                request = requests.get(result.request_id)
                if request and isinstance(request.tap, _Replying) and result.new_token_ids:
                    ready += self._pass_on(request, result, output.tap_rows[result.request_id])
                else:
                    ready.append(result)
            batch.outputs = ready
        # A prompt's rows go step by step, since whole streams would outgrow one message.
        for name, client in step.tap_readers.items():
            carrier = EngineCoreOutput(name, [])
            send_rows(carrier, output.tap_rows[name])
            results.setdefault(client, EngineCoreOutputs()).outputs.insert(0, carrier)
        return results

    def _get_local_prefix_cache_hit(self, request: Any) -> Any:
        """A cached token would have no row. vLLM looks up all but a request's last token."""
        if isinstance(request.tap, _Reading):
            request = copy(request)
            request._all_token_ids = request._all_token_ids[: request.tap.position + 1]
        return super()._get_local_prefix_cache_hit(request)

    def _pass_on(self, request: Any, result: Any, sampled_from: bytes) -> list[Any]:
        """The results that now have their rows. `sampled_from` holds each token's predecessor's."""
        state, size, ready = request.tap, self._row_bytes, []
        if state.held:
            send_rows(state.held, state.rows + sampled_from[:size])
            ready.append(state.held)
        state.held, state.rows = result, sampled_from[size : size * len(result.new_token_ids)]
        if result.finished:
            if request.num_output_tokens == request.max_tokens:
                result.finish_reason, result.stop_reason = FinishReason.LENGTH, None
            if result.finish_reason != FinishReason.STOP:  # a stop token is no part of the text
                _drop_last_token(result)
            send_rows(result, state.rows)
            ready.append(result)
        return ready


def _drop_last_token(result: Any) -> None:
    kept = result.new_token_ids = result.new_token_ids[:-1]
    if result.new_logprobs is not None:
        result.new_logprobs = result.new_logprobs.slice_request(0, len(kept)) if kept else None


class _AsyncTapScheduler(TapScheduler, AsyncScheduler):  # type: ignore[misc]
    pass


def make_scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """vLLM settles whether scheduling is asynchronous only after we have named the class."""
    exit_with_parent()  # with several workers, the scheduler has a process of its own
    chosen = _AsyncTapScheduler if vllm_config.scheduler_config.async_scheduling else TapScheduler
    return chosen(vllm_config=vllm_config, **arguments)
