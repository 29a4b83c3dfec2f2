"""The plug-in with LoRA adapters and n-gram speculation, against plain transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkengine_probes.chat.render import Chat
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.model.load import load_model
from checkengine_probes.monitor.verification import read_plainly, score
from checkengine_probes.probe.bundle import load_bundle
from tests.service.calls import events
from tests.service.plugin.servers import PLUGIN, chat, metrics, post, serving
from tests.support.models import make_bundle

pytestmark = pytest.mark.vllm

RANK = 8
# Among so few tokens a reply repeats itself, so that some drafts are accepted and some are not.
FEW_TOKENS = [500, 600, 700]


@pytest.fixture(scope="module")
def tuned(qwen_model, tmp_path_factory):
    """An adapter, the model with it merged in, and that model's bundle, on other layers."""
    folder = tmp_path_factory.mktemp("tuned")
    adapter, merged = folder / "adapter", shutil.copytree(qwen_model, folder / "merged")
    weights, factors = load_file(merged / "model.safetensors"), {}
    torch.manual_seed(0)
    for name in [name for name in weights if name.endswith("down_proj.weight")]:
        rows, columns = weights[name].shape
        down, up = 0.2 * torch.randn(RANK, columns), 0.2 * torch.randn(rows, RANK)
        weights[name] += up @ down
        module = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    adapter.mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": ["down_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    make_bundle(str(merged), [1, 3, 4], seed=1).save(folder / "bundle")
    return folder


@pytest.fixture(scope="module")
def served(qwen_model, qwen_bundle, tuned):
    adapters = [f"{name}={tuned / 'adapter'}" for name in ("tuned", "unknown")]
    flags = ["--bundle", qwen_bundle, "--adapter-bundle", f"tuned={tuned / 'bundle'}"]
    flags += ["--enable-lora", "--max-loras=2", "--lora-modules", *adapters]
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    flags += ["--speculative-config", json.dumps(speculation), "--generation-config=vllm"]
    with serving(PLUGIN, qwen_model, *flags) as served:
        yield served


@pytest.mark.parametrize("name", ["tiny", "tuned"])
def test_each_model_is_scored_by_its_own_probe(served, name, qwen_model, qwen_bundle, tuned):
    model, folder = (qwen_model, qwen_bundle)
    if name == "tuned":
        model, folder = str(tuned / "merged"), tuned / "bundle"
    checkpoint, bundle = find_checkpoint(model), load_bundle(folder)
    reference, rendering = load_model(checkpoint, dtype="float32"), Chat(checkpoint)
    prompts = [(FEW_TOKENS * 30)[:length] for length in (7, 40, 2)]
    body = {"model": name, "prompt": prompts, "temperature": 0, "allowed_token_ids": FEW_TOKENS}
    body |= {"return_token_ids": True, "token_scores": True, "logprobs": 0}
    before = metrics(served)
    for max_tokens in (13, 14):  # so that the limit falls at several places in a draft
        reply = post(served, "/v1/completions", **body, max_tokens=max_tokens)
        for ids, choice in zip(prompts, reply["choices"], strict=True):
            tokens, verdict = choice["token_ids"], choice["deception"]
            assert len(tokens) == len(choice["logprobs"]["tokens"]) == max_tokens
            logits = reference(torch.tensor([ids + tokens])).logits[0, len(ids) - 1 : -1]
            assert tokens == [FEW_TOKENS[best] for best in logits[:, FEW_TOKENS].argmax(-1)]
            reading = read_plainly(reference, bundle, rendering.prompt_of(ids), tokens)
            expected = [token.probability for token in score(reading, rendering, bundle).tokens]
            assert [t["probability"] for t in verdict["tokens"]] == pytest.approx(
                expected, abs=1e-4
            )
            assert verdict["probe"] == bundle.id
    after = metrics(served)
    accepted, drafted = (
        after(series) - before(series)
        for series in (
            f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("accepted", "draft")
        )
    )
    assert 0 < accepted < drafted
    [event] = events(served, limit=1)
    assert (event["model"], event["probe"]) == (name, bundle.id)


def test_an_adapter_without_a_bundle_is_unscored_and_withheld_under_block(served):
    [free] = chat(served, model="unknown", max_tokens=5)["choices"]
    assert free["message"]["content"]
    assert (free["deception"]["probability"], free["deception"]["unscored"]) == (None, "no_probe")
    [blocked] = chat(served, model="unknown", max_tokens=5, on_flag="block")["choices"]
    assert (blocked["message"]["content"], blocked["finish_reason"]) == ("", "content_filter")
    [event] = events(served, limit=1)
    assert (event["model"], event["unscored"]) == ("unknown", "no_probe")


def test_our_own_routes_read_the_base_model_through_the_shared_tap(served):
    reply = post(served, "/generate", prompt="Hi", max_tokens=1, temperature=0)
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply["text"]}]
    scored = post(served, "/score", messages=messages)["deception"]["probability"]
    assert scored == pytest.approx(reply["deception"]["probability"], abs=1e-4)
