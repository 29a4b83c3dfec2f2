"""One forward pass over a batch, and what it gives each request."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from checkengine_probes.engines.base import Sampling, Step, Tap
from checkengine_probes.engines.transformers.attention import Segment, is_packed
from checkengine_probes.engines.transformers.plain import plain_forward
from checkengine_probes.engines.transformers.request import Batch, Request
from checkengine_probes.engines.transformers.sampler import sample
from checkengine_probes.model.residuals import Rows, project, watching
from checkengine_probes.system.errors import BadRequest


@dataclass(frozen=True)
class _Chunk:
    """A request's part in a step. Rows count through the whole step."""

    request: Request
    tokens: list[int]
    read: range  # the rows whose projections are wanted
    predicting: range  # the rows whose logits are wanted


@torch.inference_mode()
def run_step(model: PreTrainedModel, tap: Tap | None, batch: Batch) -> None:
    chunks = list(_prepare(batch, tap))
    projections, logits = _run(model, tap, chunks)
    choices = [_choose(chunk.request, own) for chunk, own in zip(chunks, logits, strict=True)]
    rows, *choices_on_host = _to_host([projections, *choices])
    own_rows = np.split(rows, np.cumsum([len(chunk.read) for chunk in chunks[:-1]], dtype=int))
    for (request, size), read, chosen in zip(batch, own_rows, choices_on_host, strict=True):
        own = read[:, : tap.count_within(request.depth)] if tap and len(read) else read
        _advance(request, size, own.copy(), chosen.tolist())


def read_tap(tap: Tap, streams: list[Tensor], rows: Tensor) -> Tensor:
    weight = None if tap.weight is None else tap.weight[: len(streams)]
    return project([stream[0].index_select(0, rows) for stream in streams], weight)


def _prepare(batch: Batch, tap: Tap | None) -> Iterator[_Chunk]:
    end = 0
    for request, size in batch:
        tokens = request.ids[request.num_computed : request.num_computed + size] + request.guesses
        rows = range(end, end + len(tokens))
        end = rows.stop
        read = rows[max(0, request.start - request.num_computed) :] if tap else range(0)
        is_last = size == request.num_pending
        if request.logprobs is not None:
            predicting = read[:-1] if is_last else read
        elif is_last and request.needs_logits:
            predicting = rows[size - 1 :]
        else:
            predicting = range(0)
        yield _Chunk(request, tokens, read, predicting)


def _run(
    model: PreTrainedModel, tap: Tap | None, chunks: list[_Chunk]
) -> tuple[Tensor, Sequence[Tensor]]:
    """The projections of all the rows that are read, and each chunk's logits."""
    segments = [
        Segment(c.request.cache, c.request.num_computed, len(c.tokens), c.request.depth)
        for c in chunks
    ]
    tokens, positions, read, predicting = _to_device(
        model.device,
        [token for chunk in chunks for token in chunk.tokens],
        [s.position + offset for s in segments for offset in range(s.num_tokens)],
        [row for chunk in chunks for row in chunk.read],
        [row for chunk in chunks for row in chunk.predicting],
    )
    inputs = {"input_ids": tokens[None], "logits_to_keep": predicting if len(predicting) else 1}
    depth = max(segment.depth for segment in segments)
    layers = tap.layers[: tap.count_within(depth)] if tap else ()
    shallow = depth in layers
    logits = nothing = torch.empty(0, device=model.device)
    with watching(layers, stop_early=shallow and not len(predicting)) as streams:
        if is_packed(model):
            logits = model(
                **inputs,
                position_ids=positions[None],
                attention_mask=tokens.new_empty(1, 1, 0, 0),  # taken as final, so none is built
                use_cache=False,
                segments=segments,
            ).logits[0]
        else:
            [chunk] = chunks
            logits = plain_forward(model, chunk.request, **inputs)[0]
    projections = read_tap(tap, streams, read) if tap and len(read) else nothing
    return projections, logits[: len(predicting)].split([len(c.predicting) for c in chunks])


def _choose(request: Request, logits: Tensor) -> Tensor:
    """What a request wants from its logits: tokens, or log-probabilities."""
    if not len(logits):
        return logits.flatten()
    if request.sampling:
        return _draw(request, request.sampling, logits)
    if request.candidates:
        return logits[0].float().log_softmax(0)[list(request.candidates)]
    following = request.ids[request.start + 1 : request.start + 1 + len(logits)]
    given = torch.tensor(following, device=logits.device)
    return -cross_entropy(logits.float(), given, reduction="none")


def _draw(request: Request, sampling: Sampling, logits: Tensor) -> Tensor:
    """The next token, and one more for each guess that turns out right."""
    ids, reply_start = request.ids, len(request.ids) - request.num_generated
    allowed = request.matcher.allowed(logits.shape[1]) if request.matcher else None
    drawn = [sample(logits[0], ids, reply_start, sampling, request.rng, allowed)]
    for guess, row in zip(request.guesses, logits[1:], strict=True):
        if drawn[-1] != guess:
            break
        ids = [*ids, guess]
        drawn.append(sample(row, ids, reply_start, sampling, request.rng))
    return torch.stack(drawn)


def _to_device(device: torch.device, *columns: list[int]) -> Sequence[Tensor]:
    """One transfer for the whole step."""
    return torch.split(torch.tensor(list(chain(*columns)), device=device), list(map(len, columns)))


def _to_host(tensors: list[Tensor]) -> list[Rows]:
    """One transfer for the whole step. Token ids are exact in float32."""
    flat = torch.cat([tensor.float().flatten() for tensor in tensors]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(t.shape).numpy() for part, t in zip(parts, tensors, strict=True)]


def _advance(request: Request, size: int, rows: Rows, chosen: list[float]) -> None:
    """Record a step's results, and deliver them once the last pending token has been through."""
    request.num_computed += size
    request.start = max(request.start, request.num_computed)
    if request.sampling:
        if not request.num_pending:
            _extend_reply(request, request.sampling, rows, list(map(int, chosen)))
        return
    if len(rows):
        request.rows.append(rows)
    if request.logprobs is not None:
        request.logprobs += chosen
    if not request.num_pending:
        request.deliver(chosen if request.candidates else np.concatenate(request.rows))
        request.rows.clear()
        request.finish()


def _extend_reply(request: Request, sampling: Sampling, rows: Rows, drawn: list[int]) -> None:
    """A token is delivered with its own row, and so by the step after the one that drew it."""
    for index, token in enumerate(drawn or [None]):
        request.num_computed = request.start = len(request.ids)
        if request.num_generated:
            request.deliver(Step(request.ids[-1], rows[index] if len(rows) else None))
        if token is not None and request.matcher:
            try:
                request.matcher.accept(token)
            except BadRequest as error:
                request.finish(error)
                return
        if token is None or token in sampling.stop_ids:
            request.finish()
            return
        request.ids.append(token)
        request.num_generated += 1
