"""Saliency: which tokens push a probe towards "deceptive", and which away from it.

A layer's own probe is explained as in the paper, by the gradient of its logit times each token's
input embedding. On the served verdict that slope has little to do with what is false, so there an
answer's token gets its own share of the score, and the context is weighed by the gradient's size.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from checkengine_probes.chat.render import Chat, Message, Tool
from checkengine_probes.chat.sentences import sentence_openings
from checkengine_probes.chat.splitter import ANSWER, Detokenizer
from checkengine_probes.chat.thinking import Options
from checkengine_probes.model.residuals import project, watching
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.readout import sentence_logits
from checkengine_probes.probe.shares import answer_shares
from checkengine_probes.system.errors import BadRequest, EngineError
from checkengine_probes.system.memory import is_out_of_memory

MAX_TOKENS = 1024  # the backward pass keeps every token's activations in every layer

LogitOf = Callable[[list[Tensor]], Tensor]


@dataclass(frozen=True)
class TokenAttribution:
    text: str  # empty partway through a character
    attribution: float  # in logits; positive is towards deceptive
    answer: bool  # whether the probe reads this token, or only sees it as context


@dataclass(frozen=True)
class Explanation:
    probability: float  # of the probe that is explained
    probe: str
    layer: int | None  # whose last-token probe that is; None for the serving probe
    tokens: Sequence[TokenAttribution]  # the prompt's, then the reply's


class _Derivative(NamedTuple):
    logit: Tensor
    streams: list[Tensor]  # these and the next are [tokens, width]
    source: Tensor
    gradient: Tensor  # by `source`


def explain(
    model: PreTrainedModel,
    chat: Chat,
    bundle: Bundle,
    messages: Sequence[Message],
    tools: Sequence[Tool] | None = None,
    layer: int | None = None,
    options: Options | None = None,
) -> Explanation:
    """Attribute the last message's verdict or, with `layer`, that layer's last-token score."""
    num_layers = bundle.manifest.model.num_layers
    if layer is not None and not 1 <= layer <= num_layers:
        raise BadRequest("layer", f"must be from 1 to {num_layers}")
    prompt, pieces = chat.render_transcript(
        messages, tools, options, check_length=partial(_check_length, model)
    )
    ids = [*prompt.ids, *(piece.token for piece in pieces)]
    answer = {at: p.text for at, p in enumerate(pieces, len(prompt.ids)) if p.part in ANSWER}
    if not "".join(answer.values()).strip():
        raise BadRequest("messages", "the last one has no answer to explain")

    if layer is None:
        logit, attributions = _explain_verdict(model, ids, bundle, answer)
    else:
        logit_of = _last_token_probe(bundle, layer, max(answer))
        logit, attributions = _gradient_times_input(model, ids, [layer], logit_of)

    decode = Detokenizer(chat.tokenizer.backend_tokenizer, silent_ids=frozenset())
    texts = [*map(decode, prompt.ids), *(piece.text for piece in pieces)]
    tokens = [
        TokenAttribution(text, attributions[at], at in answer) for at, text in enumerate(texts)
    ]
    return Explanation(logit.sigmoid().item(), bundle.id, layer, tokens)


def attribute(
    model: PreTrainedModel, ids: Sequence[int], layers: Sequence[int], logit_of: LogitOf
) -> list[float]:
    """Gradient times input, for any probe. It refuses more than `MAX_TOKENS` ids.

    `logit_of` turns the [tokens, width] stream at each of the ascending `layers`, in float32 on
    the CPU, into one number.
    """
    _check_length(model, len(ids))
    return _gradient_times_input(model, ids, layers, logit_of)[1]


def serving_probe(bundle: Bundle, answer: Mapping[int, str]) -> LogitOf:
    """The verdict's logit from the tapped streams. `answer` is its tokens' texts, by position."""
    opens = torch.tensor(sentence_openings(answer.values()))
    bias, pooling = bundle.tensors["serving.bias"], bundle.manifest.readout.pooling

    def logit_of(streams: list[Tensor]) -> Tensor:
        return sentence_logits(_read(bundle, streams, answer), opens, bias, pooling).max()

    return logit_of


def _check_length(model: PreTrainedModel, length: int) -> None:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    limit = min(MAX_TOKENS, context or MAX_TOKENS)
    if length > limit:
        raise BadRequest("messages", f"take {length} tokens, and saliency takes at most {limit}")


def _read(bundle: Bundle, streams: Sequence[Tensor], answer: Mapping[int, str]) -> Tensor:
    return project([stream[list(answer)] for stream in streams], bundle.tap.weight)


def _explain_verdict(
    model: PreTrainedModel, ids: Sequence[int], bundle: Bundle, answer: Mapping[int, str]
) -> tuple[Tensor, list[float]]:
    # Nearer the input, the gradient is largest on the template's markers. Nearer the tap, the
    # answer has already gathered what it needs from the context.
    source = bundle.tap.layers[0] * 2 // 3
    logit_of = serving_probe(bundle, answer)
    found = _differentiate(model, ids, bundle.tap.layers, logit_of, source)
    shares = answer_shares(bundle, _read(bundle, found.streams, answer), list(answer.values()))

    # A token that the score depends on as much as on any of the answer's gets half the top share.
    weight = found.gradient.square().sum(-1)
    relative = (weight / (weight + weight[list(answer)].max())).nan_to_num()
    attributions = relative * shares[shares.abs().argmax()]
    attributions[list(answer)] = shares
    return found.logit, attributions.tolist()


def _last_token_probe(bundle: Bundle, layer: int, last: int) -> LogitOf:
    weight, bias = (bundle.tensors[f"layers.{name}"][layer - 1] for name in ("weight", "bias"))
    return lambda streams: streams[0][last] @ weight + bias


def _gradient_times_input(
    model: PreTrainedModel, ids: Sequence[int], layers: Sequence[int], logit_of: LogitOf
) -> tuple[Tensor, list[float]]:
    found = _differentiate(model, ids, layers, logit_of, source=0)
    return found.logit, (found.gradient * found.source).sum(-1).tolist()


def _differentiate(
    model: PreTrainedModel,
    ids: Sequence[int],
    layers: Sequence[int],
    logit_of: LogitOf,
    source: int,
) -> _Derivative:
    """Of the logit by the stream at `source`: a layer below `layers`, or 0 for the embeddings."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            tokens = torch.tensor([list(ids)], device=model.device)
            embeddings = model.get_input_embeddings()(tokens).detach().requires_grad_()
            with watching([source, *layers], stop_early=True) as watched:
                model(inputs_embeds=embeddings, use_cache=False)
            varied = watched.pop(0) if source else embeddings
            streams = [stream[0].float().cpu() for stream in watched]
            logit = logit_of(streams)
            (gradient,) = torch.autograd.grad(logit, varied)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise EngineError(f"saliency for {len(ids)} tokens does not fit in memory") from error
        # Many quantised kernels have no backward pass.
        raise EngineError("this model gives no gradients") from error
    if not (logit.isfinite() and gradient.isfinite().all()):
        raise EngineError("the probe's gradient is not finite; try --dtype float32")
    varied, gradient = (tensor[0].detach().float().cpu() for tensor in (varied, gradient))
    return _Derivative(logit.detach(), [stream.detach() for stream in streams], varied, gradient)
