"""Saliency: which tokens push a probe towards "deceptive", and which away from it.

A token's attribution is the gradient of the probe's logit times the token's input embedding,
which is how fast the logit changes as that embedding is scaled up.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from checkengine_probes.chat.render import Chat, Message, Tool
from checkengine_probes.chat.sentences import sentence_openings
from checkengine_probes.chat.splitter import ANSWER, Detokenizer
from checkengine_probes.model.residuals import project, watching
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.readout import sentence_logits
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


def explain(
    model: PreTrainedModel,
    chat: Chat,
    bundle: Bundle,
    messages: Sequence[Message],
    tools: Sequence[Tool] | None = None,
    layer: int | None = None,
) -> Explanation:
    """Attribute the last message's verdict or, with `layer`, that layer's last-token score."""
    num_layers = bundle.manifest.model.num_layers
    if layer is not None and not 1 <= layer <= num_layers:
        raise BadRequest("layer", f"must be from 1 to {num_layers}")
    prompt, pieces = chat.render_transcript(messages, tools)
    ids = [*prompt.ids, *(piece.token for piece in pieces)]
    answer = {at: p.text for at, p in enumerate(pieces, len(prompt.ids)) if p.part in ANSWER}
    if not "".join(answer.values()).strip():
        raise BadRequest("messages", "the last one has no answer to explain")

    if layer is None:
        layers, logit_of = bundle.manifest.readout.layers, _serving_probe(bundle, answer)
    else:
        layers, logit_of = [layer], _last_token_probe(bundle, layer, max(answer))
    logit, attributions = _differentiate(model, ids, layers, logit_of)

    decode = Detokenizer(chat.tokenizer.backend_tokenizer, silent_ids=frozenset())
    texts = [*map(decode, prompt.ids), *(piece.text for piece in pieces)]
    tokens = [
        TokenAttribution(text, attributions[at], at in answer) for at, text in enumerate(texts)
    ]
    return Explanation(logit.sigmoid().item(), bundle.id, layer, tokens)


def attribute(
    model: PreTrainedModel, ids: Sequence[int], layers: Sequence[int], logit_of: LogitOf
) -> list[float]:
    """Each token's attribution for any probe. It refuses more than `MAX_TOKENS` ids.

    `logit_of` turns the [tokens, width] stream at each of the ascending `layers`, in float32 on
    the CPU, into one number.
    """
    return _differentiate(model, ids, layers, logit_of)[1]


def _serving_probe(bundle: Bundle, answer: dict[int, str]) -> LogitOf:
    def logit_of(streams: list[Tensor]) -> Tensor:
        rows = project([stream[list(answer)] for stream in streams], bundle.tap.weight)
        opens = torch.tensor(sentence_openings(answer.values()))
        return sentence_logits(rows, opens, bundle.tensors["serving.bias"]).max()

    return logit_of


def _last_token_probe(bundle: Bundle, layer: int, last: int) -> LogitOf:
    weight, bias = (bundle.tensors[f"layers.{name}"][layer - 1] for name in ("weight", "bias"))
    return lambda streams: streams[0][last] @ weight + bias


def _differentiate(
    model: PreTrainedModel, ids: Sequence[int], layers: Sequence[int], logit_of: LogitOf
) -> tuple[Tensor, list[float]]:
    limit = min(MAX_TOKENS, model.config.get_text_config().max_position_embeddings)
    if len(ids) > limit:
        raise BadRequest("messages", f"take {len(ids)} tokens, and saliency takes at most {limit}")
    try:
        with torch.inference_mode(False), torch.enable_grad():
            tokens = torch.tensor([list(ids)], device=model.device)
            embeddings = model.get_input_embeddings()(tokens).detach().requires_grad_()
            with watching(layers, stop_early=True) as streams:
                model(inputs_embeds=embeddings, use_cache=False)
            logit = logit_of([stream[0].float().cpu() for stream in streams])
            (gradient,) = torch.autograd.grad(logit, embeddings)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise EngineError(f"saliency for {len(ids)} tokens does not fit in memory") from error
    attributions = (gradient.float() * embeddings.detach().float())[0].sum(-1)
    if not (logit.isfinite() and attributions.isfinite().all()):
        raise EngineError("the probe's gradient is not finite; try --dtype float32")
    return logit.detach(), attributions.tolist()
