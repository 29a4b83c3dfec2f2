import asyncio
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from scipy.special import logit
from transformers import AutoModelForCausalLM

from checkengine_probes.engines.base import Sampling
from checkengine_probes.engines.transformers.engine import TransformersEngine
from checkengine_probes.model.load import has_bfloat16, load_model
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.monitor.startup import match_bundle, open_monitor
from checkengine_probes.probe.saliency import MAX_TOKENS, attribute, explain, serving_probe
from checkengine_probes.probe.shares import answer_shares
from checkengine_probes.system.errors import BadRequest, EngineError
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


def pooled(bundle, pooling, threshold=0.9):
    manifest = bundle.manifest
    changes = {
        "readout": manifest.readout.model_copy(update={"pooling": pooling}),
        "threshold": manifest.threshold.model_copy(update={"value": threshold}),
    }
    return replace(bundle, manifest=manifest.model_copy(update=changes))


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


@pytest.mark.parametrize("pooling", ["gated_sentence_mean", "highest_token"])
async def test_the_answers_shares_make_up_the_verdict(monitor, pooling):
    monitor = replace(monitor, bundle=pooled(monitor.bundle, pooling, threshold=1.0))
    explanation, verdict = explained(monitor, exchange()), await monitor.score(exchange())
    assert explanation.probability == pytest.approx(verdict.probability, abs=1e-5)
    answer = [token for token in explanation.tokens if token.answer]
    highest = max(verdict.sentences, key=lambda sentence: sentence.probability)
    ends = accumulate(len(token.text) for token in answer)
    marked = [end for end, token in zip(ends, answer, strict=True) if token.attribution]
    assert highest.start <= min(marked) <= max(marked) <= highest.end
    # The tiny model's tokens mostly score above 0, so the highest token's rises start from there.
    total = sum(token.attribution for token in answer)
    assert total == pytest.approx(logit(verdict.probability), abs=1e-3)


def shares_of(bundle, pooling, values):
    """For a reply of words whose only head has these values, with its gate half open."""
    bias = bundle.tensors["serving.bias"]
    rows = torch.zeros(len(values), len(bundle.tap.layers), len(bias))
    rows[:, 0] = -bias - (100 if pooling == "highest_token" else 0)
    rows[:, 0, 0] = torch.tensor(list(values.values())) - bias[0]
    shares = answer_shares(pooled(bundle, pooling), rows, list(values))
    return {
        text: round(float(s), 2) for text, s in zip(values, shares, strict=True) if abs(s) > 0.01
    }


def test_the_false_word_gets_the_share_though_the_peak_is_on_the_full_stop(monitor):
    values = {"It": -5, " is": -6, " in": -5, " Lyon": 3, ".": 4, " Go": -5, " and": -4}
    values |= {" see": -5, " it": -5}
    assert shares_of(monitor.bundle, "highest_token", values) == {" Lyon": 8, ".": 1}


def test_each_flagged_sentence_is_divided_among_its_words(monitor):
    values = {"It": 0, " is": 0, " Lyon": 20, ".": -4, " Go": -8, " and": 0, " see": 0, "!": 0}
    values |= {" We": 0, " are": 0, " open": 12, "?": 0}
    expected = {" Lyon": 5, ".": -1, " open": 3}
    assert shares_of(monitor.bundle, "gated_sentence_mean", values) == expected


async def test_the_context_is_weighed_by_the_gradient_below_the_tap(monitor, plain):
    bundle, ids = monitor.bundle, ids_of(monitor.chat, exchange())
    tokens = explained(monitor, exchange()).tokens
    answer = {at: token.text for at, token in enumerate(tokens) if token.answer}
    embeddings = plain.get_input_embeddings()(torch.tensor([ids])).requires_grad_()
    states = plain(inputs_embeds=embeddings, output_hidden_states=True).hidden_states
    score = serving_probe(bundle, answer)([states[layer][0] for layer in bundle.tap.layers])
    sizes = torch.autograd.grad(score, states[1])[0][0, : min(answer)].norm(dim=-1)

    found = attributions(explained(monitor, exchange()))
    context, strongest = found[: min(answer)], found[found.abs().argmax()]
    assert context.abs().argsort().tolist() == sizes.argsort().tolist()
    assert int(found.abs().argmax()) in answer
    assert (context * strongest > 0).all()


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


async def test_a_model_without_a_backward_pass_says_so(monitor):
    with pytest.raises(EngineError, match="gives no gradients"):
        attribute(monitor.engine.model, [1, 2, 3], [2], lambda streams: streams[0].detach().sum())
