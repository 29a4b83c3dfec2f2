"""Carries orders into vLLM's engine process and rows out of it, in fields meant for other uses."""

from collections.abc import Mapping
from typing import Any

from checkengine_probes.engines.vllm.tap import TAP_KEY, Order


def send_order(params: Any, order: Order) -> None:
    """It replaces whatever a client may have put under the same key."""
    params.extra_args = {**(params.extra_args or {}), TAP_KEY: order}


def order_of(request: Any) -> Order | None:
    params = request.sampling_params
    return params.extra_args.get(TAP_KEY) if params and params.extra_args else None


def send_rows(output: Any, data: bytes) -> None:
    output.kv_transfer_params = {TAP_KEY: data}


def receive_rows(llm: Any, inboxes: Mapping[str, bytearray]) -> None:
    """Move each request's rows to its inbox, before vLLM sees the outputs that carry them.

    Any later is too late: vLLM merges the outputs of a slow reader, keeps only the last one's
    field, and copies that into responses.
    """
    processor = llm.output_processor
    process = processor.process_outputs

    def process_outputs(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            carried, output.kv_transfer_params = output.kv_transfer_params, None
            state = processor.request_states.get(output.request_id)
            if carried and state and state.external_req_id in inboxes:
                inboxes[state.external_req_id].extend(carried[TAP_KEY])
        own = [output for output in outputs if output.new_token_ids or output.finished]
        return process(own, *args, **kwargs)

    processor.process_outputs = process_outputs
