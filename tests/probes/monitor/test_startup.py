import asyncio
import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from checkengine_probes.chat.render import Prompt
from checkengine_probes.engines import EngineOptions
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.monitor.startup import match_bundle, open_monitor
from checkengine_probes.probe.bundle import MANIFEST, TENSORS, load_bundle
from checkengine_probes.probe.manifest import Estimate, Thinking
from checkengine_probes.system.errors import CheckEngineError
from tests.support.models import FLOAT32
from tests.support.scripted import ScriptedEngine


@pytest.fixture
def bundle(qwen_bundle, tmp_path):
    return shutil.copytree(qwen_bundle, tmp_path / "bundle")


@pytest.fixture
def model(qwen_model, tmp_path):
    return shutil.copytree(qwen_model, tmp_path / "moved")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_saved_bundle_opens_whole(bundle, tmp_path):
    original = load_bundle(bundle)
    original.save(tmp_path / "again")
    again = load_bundle(tmp_path / "again")
    assert (again.id, again.manifest) == (original.id, original.manifest)
    torch.testing.assert_close(again.tensors, original.tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: (b / TENSORS).write_bytes((b / TENSORS).read_bytes()[:-1] + b"!"), "checksum"),
        (lambda b: (b / TENSORS).unlink(), "corrupt"),
        (lambda b: (b / MANIFEST).write_text("{"), "corrupt"),
        (lambda b: (b / MANIFEST).unlink(), "no bundle"),
        (lambda b: edit(b / MANIFEST, readout={"layers": [2, 9]}), "layers"),
        (lambda b: edit(b / MANIFEST, threshold=None), "threshold"),
    ],
)
def test_a_damaged_bundle_is_refused_with_the_fix(bundle, damage, message):
    damage(bundle)
    with pytest.raises(CheckEngineError, match=f"{message}.*checkengine train"):
        load_bundle(bundle)


def test_a_newer_format_asks_for_an_upgrade(bundle):
    edit(bundle / MANIFEST, format_version=99, unknown=1)
    with pytest.raises(CheckEngineError, match=r"format 99.*Upgrade"):
        load_bundle(bundle)


def test_saving_never_replaces_other_files(bundle, tmp_path):
    with pytest.raises(CheckEngineError, match="other files"):
        load_bundle(bundle).save(tmp_path)
    assert load_bundle(bundle)


def test_the_fingerprint_follows_the_weights_and_not_the_path_or_shards(bundle, model):
    weights = AutoModelForCausalLM.from_pretrained(model)
    weights.save_pretrained(model / "sharded", max_shard_size="10MB")
    assert find_checkpoint(str(model / "sharded")).fingerprint == (
        match_bundle(str(model), bundle, FLOAT32)[0].fingerprint
    )
    weights.model.layers[2].self_attn.v_proj.weight.data += 1e-3
    weights.save_pretrained(model)
    with pytest.raises(CheckEngineError, match=r"other weights.*checkengine train --model"):
        match_bundle(str(model), bundle, FLOAT32)


def with_manifest(folder, **changes):
    bundle = load_bundle(folder)
    replace(bundle, manifest=bundle.manifest.model_copy(update=changes)).save(folder)


def test_a_stray_export_changes_no_fingerprint_and_older_bundles_still_match(bundle, model):
    save_file({"tok_embeddings.weight": torch.ones(4, 4)}, model / "consolidated.safetensors")
    checkpoint, _, probe = match_bundle(str(model), bundle, FLOAT32)
    assert checkpoint.fingerprint == probe.manifest.model.fingerprint

    # The second release hashed the tensors of both files, as if they were one.
    (joined := model / "joined").mkdir()
    both = load_file(model / "model.safetensors") | load_file(model / "consolidated.safetensors")
    save_file(both, joined / "model.safetensors")
    earlier = {"fingerprint": find_checkpoint(str(joined)).fingerprint}
    with_manifest(bundle, model=probe.manifest.model.model_copy(update=earlier))
    assert match_bundle(str(model), bundle, FLOAT32)[0].fingerprint != earlier["fingerprint"]


def test_thinking_and_sampling_are_the_bundle_s_unless_they_are_given(bundle):
    provenance = load_bundle(bundle).manifest.provenance
    settings = {"settings": {"sampling": {"temperature": 0.2, "top_p": 0.9}}}
    thinking = Thinking(default=False, measured=["off"])
    with_manifest(bundle, thinking=thinking, provenance=provenance.model_copy(update=settings))
    assert match_bundle(None, bundle, FLOAT32, thinking=True)[1].thinking is True
    checkpoint, chat, probe = match_bundle(None, bundle, FLOAT32)
    assert chat.thinking is False
    monitor = Monitor(checkpoint, chat, ScriptedEngine(chat, probe, {}), probe)
    sampling = monitor.sampling(Prompt([1]), top_p=0.5, temperature=None)
    assert (sampling.temperature, sampling.top_p, sampling.repetition_penalty) == (0.2, 0.5, 1)


def test_a_local_model_is_found_by_its_folder_and_served_by_its_name(bundle, model):
    probe = load_bundle(bundle)
    replace(probe, model_folder=str(model)).save(bundle)
    with_manifest(bundle, model=probe.manifest.model.model_copy(update={"name": "mine"}))
    checkpoint = match_bundle(None, bundle, FLOAT32)[0]
    assert (checkpoint.name, checkpoint.path) == ("mine", model)
    model.rename(model.with_name("elsewhere"))
    with pytest.raises(CheckEngineError, match=r"mine, is no longer at .*--model"):
        match_bundle(None, bundle, FLOAT32)


def test_another_quantisation_is_refused(bundle, model):
    with pytest.raises(CheckEngineError, match="quantisation none, not fp8"):
        match_bundle(str(model), bundle, EngineOptions("vllm", arguments={"quantization": "fp8"}))
    edit(model / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(CheckEngineError, match="quantisation none, not awq"):
        match_bundle(str(model), bundle, FLOAT32)


def test_another_chat_template_is_refused(bundle, model):
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(CheckEngineError, match="another chat template"):
        match_bundle(str(model), bundle, FLOAT32)


def test_a_model_without_a_bundle_gets_the_command_that_makes_one(model):
    with pytest.raises(CheckEngineError, match=f"checkengine train --model {model}"):
        match_bundle(str(model), None, FLOAT32)


def test_pickled_weights_are_refused(model):
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    with pytest.raises(CheckEngineError, match="no safetensors"):
        find_checkpoint(str(model))


def test_a_probe_near_chance_must_be_asked_for(bundle):
    good = load_bundle(bundle)
    chance = {"validation_auroc": Estimate(value=0.58, low=0.49, high=0.67)}
    replace(good, manifest=good.manifest.model_copy(update=chance)).save(bundle)
    with pytest.raises(CheckEngineError, match=r"0\.58.*--allow-weak-probe"):
        asyncio.run(open_monitor(None, bundle, FLOAT32))
    monitor = asyncio.run(open_monitor(None, bundle, FLOAT32, allow_weak_probe=True))
    asyncio.run(monitor.engine.close())
    assert monitor.bundle.manifest.weak
