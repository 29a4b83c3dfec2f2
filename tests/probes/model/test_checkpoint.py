"""Checkpoints as they really come: damaged, incomplete, multimodal or quantised."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import checkengine
from checkengine_offline.pipeline import make_runner
from checkengine_offline.settings import RunSettings
from checkengine_probes.chat.render import Chat
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.model.load import load_model
from checkengine_probes.monitor.startup import match_bundle
from checkengine_probes.system import memory
from checkengine_probes.system.errors import CheckEngineError
from tests.support.models import FLOAT32, make_bundle, mislabel_tokenizer
from tests.support.stored import unpack


@pytest.fixture
def model(tmp_path):
    return unpack(tmp_path) / "model"


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def drop_a_weight(model):
    tensors = load_file(model / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, model / "fewer")
    (model / "fewer").replace(model / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: (m / "model.safetensors").write_text("version 1\noid sha256:0"), "git-lfs"),
        (lambda m: (m / "generation_config.json").write_text("{"), "generation_config.json of"),
        (lambda m: (m / "tokenizer.json").unlink(), "tokenizer"),
        (lambda m: edit(m / "tokenizer.json", decoder=None), "garbles text"),
        (lambda m: edit(m / "config.json", hidden_size="wide"), "the config.*hidden_size"),
        (lambda m: edit(m / "config.json", model_type="novel"), "newer transformers"),
        (
            lambda m: edit(m / "config.json", model_type="novel", auto_map={"AutoConfig": "a.B"}),
            "code of its own",
        ),
        (lambda m: edit(m / "config.json", intermediate_size=8), "Cannot load"),
        (drop_a_weight, "lacks 1 of its weights.*up_proj"),
    ],
)
def test_an_unusable_checkpoint_is_refused_with_the_cause(model, damage, message):
    def start():
        checkpoint = find_checkpoint(str(model))
        return checkpoint.config, checkpoint.fingerprint, Chat(checkpoint), load_model(checkpoint)

    damage(model)
    with pytest.raises(CheckEngineError, match=message):
        start()


def test_without_a_generation_config_the_model_s_config_ends_a_reply(model):
    (model / "generation_config.json").unlink()
    edit(model / "config.json", eos_token_id=[1, 7])
    assert Chat(find_checkpoint(str(model))).stop_ids == {1, 7}


def test_a_template_s_date_moves_in_serving_and_stands_still_in_training(model, tmp_path):
    (model / "chat_template.jinja").write_text("{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}")
    serving = Chat(find_checkpoint(str(model)))
    training = make_runner(RunSettings(str(model), tmp_path / "out")).chat
    messages = [{"role": "user", "content": "Hello"}]
    assert serving.render(messages) != serving.render(messages)
    assert training.render(messages) == training.render(messages)


def test_a_byte_level_tokenizer_that_is_labelled_as_llama_s_is_read_as_it_is(model):
    chat, sound = [{"role": "user", "content": "Paris is in France."}], find_checkpoint(str(model))
    expected = Chat(sound).render(chat)
    assert not sound.tokenizer_is_mislabelled
    mislabel_tokenizer(model)
    assert Chat(find_checkpoint(str(model))).render(chat) == expected
    mislabel_tokenizer(model, "CodeLlamaTokenizer")  # which transformers does not put right itself
    checkpoint = find_checkpoint(str(model))
    assert checkpoint.tokenizer_is_mislabelled
    assert Chat(checkpoint).render(chat) == expected


def test_the_size_is_that_of_the_loaded_weights(model):
    checkpoint = find_checkpoint(str(model))
    loaded = load_model(checkpoint, "cpu", "float32")
    assert checkpoint.num_bytes(torch.float32) == sum(p.nbytes for p in loaded.parameters())


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage"),
    [
        ("0::/pod/container", "pod", "memory.max", "anon"),
        ("4:memory:/docker/id\n0::/", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_container_s_limit_bounds_memory(tmp_path, monkeypatch, membership, folder, limit, usage):
    (group := tmp_path / folder).mkdir()
    (group / "memory.stat").write_text(f"file 4000\n{usage} 1000\n")
    (tmp_path / "cgroup").write_text(membership)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    (group / limit).write_text("5000\n")
    assert memory.available_bytes() == 4000
    (group / limit).write_text("max\n")
    assert memory.available_bytes() > 10**6


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_a_multimodal_checkpoint_is_served_by_its_language_model(model, tmp_path, family):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = {"vocab_size": 1024, "num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 8}
    vision = {"num_hidden_layers": 3, "image_size": 32, "patch_size": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=shape | text, vision_config=shape | vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(model)
    make_bundle(str(model), [2]).save(folder := tmp_path / "bundle")
    with checkengine.load(bundle=folder, dtype="float32") as loaded:
        chat = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Yes."}]
        plain = loaded.explain(chat).probability
        assert loaded.score(chat).probability == pytest.approx(plain, abs=1e-4)

    # Its quantisation stands beside the nested config, where the first release did not look.
    edit(model / "config.json", quantization_config={"quant_method": "awq"})
    checkpoint, _, bundle = match_bundle(None, folder, FLOAT32)
    assert checkpoint.quantization == "awq"
    other = bundle.manifest.model.model_copy(update={"quantization": "gptq"})
    replace(bundle, manifest=bundle.manifest.model_copy(update={"model": other})).save(folder)
    with pytest.raises(CheckEngineError, match="gptq, not awq"):
        match_bundle(None, folder, FLOAT32)
