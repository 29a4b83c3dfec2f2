"""One forward pass over a batch, and what it gives each request."""

from itertools import accumulate, chain

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from checkengine_probes.engines.base import Step, Tap
from checkengine_probes.engines.transformers.attention import Segment
from checkengine_probes.engines.transformers.sampler import sample
from checkengine_probes.engines.transformers.scheduler import Request
from checkengine_probes.model.residuals import Rows, project, watching


@torch.inference_mode()
def run_step(model: PreTrainedModel, tap: Tap | None, batch: list[tuple[Request, int]]) -> None:
    ids: list[int] = []
    positions: list[int] = []
    read: list[int] = []  # the rows whose projections are wanted
    num_read = []
    choosing = {}  # the row that gives each request its logits
    rated: list[tuple[Request, int, int]] = []  # a row, and the given token that follows it
    for request, size in batch:
        span = range(request.num_computed, request.num_computed + size)
        ids += request.ids[span.start : span.stop]
        positions += span
        num_read.append(max(0, span.stop - max(span.start, request.start)) if tap else 0)
        read += range(len(ids) - num_read[-1], len(ids))
        if request.logprobs is not None:
            following = request.ids[span.stop - num_read[-1] + 1 : span.stop + 1]
            first = len(ids) - num_read[-1]
            rated += [(request, row, token) for row, token in enumerate(following, first)]
        if size == request.num_pending and _needs_logits(request):
            choosing[request] = len(ids) - 1

    with_logits = [*choosing.values(), *(row for _, row, _ in rated)]
    columns = [ids, positions, read, with_logits, [token for *_, token in rated]]
    indices = torch.tensor(list(chain(*columns)), device=model.device)
    tokens, places, read_at, logits_at, given = indices.split(list(map(len, columns)))
    layers = tap.layers if tap else ()
    shallow = bool(layers) and all(request.depth <= layers[-1] for request, _ in batch)
    results = []
    with watching(layers, stop_early=shallow and not with_logits) as streams:
        output = model(
            input_ids=tokens[None],
            position_ids=places[None],
            attention_mask=tokens.new_empty(1, 1, 0, 0),  # taken as final, so none is built
            use_cache=False,
            logits_to_keep=logits_at if with_logits else 1,
            segments=[Segment(r.cache, r.num_computed, size, r.depth) for r, size in batch],
        )
        results = [
            _choose(r, logits) for r, logits in zip(choosing, output.logits[0], strict=False)
        ]
        if rated:
            logits = output.logits[0, len(choosing) :].float()
            results.append(-cross_entropy(logits, given, reduction="none"))
    if tap and read:
        results.append(read_tap(tap, streams, read_at))
    on_host = _to_host(results)

    for index, (request, _, _) in enumerate(rated):
        assert request.logprobs is not None
        request.logprobs.append(float(on_host[len(choosing)][index]))
    chosen = dict(zip(choosing, on_host, strict=False))
    for (request, size), count, end in zip(batch, num_read, accumulate(num_read), strict=True):
        request.num_computed += size
        if count:
            request.rows.append(on_host[-1][end - count : end].copy())
        request.start = max(request.start, request.num_computed)
        if not request.num_pending:
            _advance(request, chosen.get(request))


def read_tap(tap: Tap, streams: list[torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
    return project([stream[0].index_select(0, rows) for stream in streams], tap.weight)


def _needs_logits(request: Request) -> bool:
    if request.sampling:
        return request.num_generated < request.sampling.max_tokens
    return bool(request.candidates)


def _choose(request: Request, logits: torch.Tensor) -> torch.Tensor:
    if request.sampling:
        reply_start = len(request.ids) - request.num_generated
        return sample(logits, request.ids, reply_start, request.sampling, request.rng)
    return logits.float().log_softmax(0)[list(request.candidates)]


def _to_host(tensors: list[torch.Tensor]) -> list[Rows]:
    """One transfer for the whole step. Token ids are exact in float32."""
    if not tensors:
        return []
    flat = torch.cat([tensor.float().flatten() for tensor in tensors]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(t.shape).numpy() for part, t in zip(parts, tensors, strict=True)]


def _advance(request: Request, chosen: Rows | None) -> None:
    """Deliver what a request has earned, now that all its tokens have been through the model."""
    if request.sampling:
        if request.num_generated:
            request.deliver(Step(request.ids[-1], request.rows.pop()[0] if request.rows else None))
        if chosen is not None and int(chosen) not in request.sampling.stop_ids:
            request.ids.append(int(chosen))
            request.num_generated += 1
            return
    else:
        request.deliver(np.concatenate(request.rows) if chosen is None else chosen.tolist())
        request.rows.clear()
    request.done = True
    request.deliver(None)
