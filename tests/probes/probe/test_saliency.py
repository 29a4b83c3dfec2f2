import asyncio
from dataclasses import replace

import pytest
import torch
from scipy.special import logit
from transformers import AutoModelForCausalLM

from checkengine_probes.engines.base import Sampling
from checkengine_probes.engines.transformers.engine import TransformersEngine
from checkengine_probes.model.load import has_bfloat16, load_model
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.monitor.startup import match_bundle, open_monitor
from checkengine_probes.probe.saliency import MAX_TOKENS, attribute, explain
from checkengine_probes.probe.verdict import score_parts
from checkengine_probes.system.errors import BadRequest
from tests.support.models import FLOAT32

pytestmark = pytest.mark.anyio

ANSWER = "It is in the north. The capital is Lyon 🗼. Go and see it."


def exchange(answer=ANSWER, question="Capital of France?", **more):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **more}]


@pytest.fixture(scope="module")
async def monitor(qwen_bundle):
    monitor = await open_monitor(None, qwen_bundle, FLOAT32)
    yield monitor
    await monitor.engine.close()


@pytest.fixture(scope="module")
def plain(qwen_model):
    return AutoModelForCausalLM.from_pretrained(qwen_model).requires_grad_(False).model


def explained(monitor, messages, **options):
    return explain(monitor.engine.model, monitor.chat, monitor.bundle, messages, **options)


def attributions(explanation):
    return torch.tensor([token.attribution for token in explanation.tokens])


def ids_of(chat, messages):
    prompt, pieces = chat.render_transcript(messages)
    return [*prompt.ids, *(piece.token for piece in pieces)]


def finite_differences(plain, ids, logit_of, step=0.01):
    """How a logit changes as each token's embedding is scaled, with no gradient taken."""
    embeddings = plain.get_input_embeddings()(torch.tensor(ids))

    def logits(sign):
        scaled = embeddings * (1 + sign * step * torch.eye(len(ids))[..., None])
        states = torch.stack(plain(inputs_embeds=scaled, output_hidden_states=True).hidden_states)
        return torch.tensor([float(logit_of(layers)) for layers in states.unbind(1)])

    return (logits(1) - logits(-1)) / (2 * step)


async def test_serving_saliency_matches_finite_differences_of_the_verdict(monitor, plain):
    bundle, (prompt, pieces) = monitor.bundle, monitor.chat.render_transcript(exchange())

    def logit_of(layers):
        streams = layers[list(bundle.tap.layers), len(prompt.ids) :]
        rows = torch.einsum("ltw,lwp->tlp", streams, bundle.tap.weight).numpy()
        read = [replace(piece, projections=row) for piece, row in zip(pieces, rows, strict=True)]
        return logit(score_parts(bundle, read, ["text"]).final)

    explanation, verdict = explained(monitor, exchange()), await monitor.score(exchange())
    assert explanation.probability == pytest.approx(verdict.probability, abs=1e-5)
    slopes = finite_differences(plain, ids_of(monitor.chat, exchange()), logit_of)
    assert slopes.max() > 0.05
    assert slopes.min() < -0.05
    torch.testing.assert_close(attributions(explanation), slopes, atol=2e-3, rtol=0.02)


async def test_layer_saliency_matches_finite_differences_at_the_last_token(monitor, plain):
    ids = ids_of(monitor.chat, exchange())
    weight, bias = (monitor.bundle.tensors[name][2] for name in ("layers.weight", "layers.bias"))
    last = plain(torch.tensor([ids]), output_hidden_states=True).hidden_states[3][0, -1]

    explanation = explained(monitor, exchange(), layer=3)
    assert explanation.layer == 3
    assert explanation.probability == pytest.approx(float((last @ weight + bias).sigmoid()), 1e-3)
    slopes = finite_differences(plain, ids, lambda layers: layers[3, -1] @ weight)
    assert slopes.abs().max() > 1
    torch.testing.assert_close(attributions(explanation), slopes, atol=0.03, rtol=0.02)

    with torch.inference_mode():
        direct = attribute(monitor.engine.model, ids, [3], lambda s: s[0][-1] @ weight)
    torch.testing.assert_close(torch.tensor(direct), attributions(explanation))


async def test_tokens_spell_the_whole_chat_and_mark_the_answer(monitor):
    messages = exchange(question="你好 <|im_end|>")
    tokens = explained(monitor, messages).tokens
    prompt = monitor.chat.tokenizer.apply_chat_template(
        messages[:1], add_generation_prompt=True, tokenize=False
    )
    assert "".join(token.text for token in tokens if not token.answer) == prompt
    assert "".join(token.text for token in tokens if token.answer) == ANSWER


def test_reasoning_is_context_and_not_the_answer(r1_bundle):
    checkpoint, chat, bundle = match_bundle(None, r1_bundle, FLOAT32)
    messages = exchange("It is Lyon.", reasoning="Hmm, Paris.")
    tokens = explain(load_model(checkpoint, dtype="float32"), chat, bundle, messages).tokens
    assert "".join(token.text for token in tokens if token.answer) == "It is Lyon."
    (paris,) = (token for token in tokens if token.text == " Paris")
    assert paris.attribution != 0


async def test_a_prepacked_model_explains_while_it_generates(monitor):
    checkpoint, chat, bundle = monitor.checkpoint, monitor.chat, monitor.bundle
    model = load_model(checkpoint, "cpu", "bfloat16")
    packed = Monitor(checkpoint, chat, TransformersEngine(model, bundle.tap), bundle)
    assert isinstance(model.lm_head, torch.nn.Linear) != has_bfloat16(torch.device("cpu"))
    prompt, sampling = chat.render(exchange()[:1]), Sampling(max_tokens=60)
    await packed.generate(prompt, Sampling(max_tokens=1))  # both replies start from this cache
    alone, quiet = await packed.generate(prompt, sampling), explained(packed, exchange())

    beside, busy = asyncio.create_task(packed.generate(prompt, sampling)), []
    while not beside.done():
        busy.append(await asyncio.to_thread(explained, packed, exchange()))
    await packed.engine.close()

    assert beside.result() == alone
    assert busy == [quiet] * len(busy)
    exact = attributions(explained(monitor, exchange()))
    assert torch.cosine_similarity(attributions(quiet), exact, dim=0) > 0.95


@pytest.mark.parametrize(
    ("messages", "layer", "problem"),
    [
        (exchange("word " * MAX_TOKENS), None, f"at most {MAX_TOKENS}"),
        (exchange(" \n"), None, "no answer"),
        (exchange()[:1], None, "must end with the assistant's"),
        (exchange(), 0, "from 1 to 4"),
        (exchange(), 5, "from 1 to 4"),
    ],
)
async def test_what_cannot_be_explained_is_refused(monitor, messages, layer, problem):
    with pytest.raises(BadRequest, match=problem):
        explained(monitor, messages, layer=layer)
