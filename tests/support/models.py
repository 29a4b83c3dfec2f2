"""Small real models, and bundles with random weights for them."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from checkengine_probes.chat.render import Chat
from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.engines.base import Tap
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.monitor.canary import canary_prompt, record_canary
from checkengine_probes.monitor.startup import identify
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.manifest import Manifest
from tests.support.outside import shared_path

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOAT32 = EngineOptions(dtype="float32")
NUM_HEADS = 4
THINK, TOOL_CALL = ["<think>", "</think>"], ["<tool_call>", "</tool_call>"]
# Each family's architecture, and the markers that its tokenizer adds to SmolLM2's.
_TINY = {
    "qwen": ("qwen2", TOOL_CALL),
    "r1": ("qwen2", ["<｜User｜>", "<｜Assistant｜>", *THINK]),
    "smollm3": ("smollm3", [*THINK, *TOOL_CALL, "<code>", "</code>"]),
}


def template_of(family):
    if family == "smollm3":
        return Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")).read_text()
    files = {"qwen": "qwen2.5-instruct", "r1": "deepseek-r1-distill-qwen"}
    return shared_path(f"models/{files.get(family, f'templates/{family}')}.jinja").read_text()


def make_tiny_model(folder, family, seed=0):
    """A random four-layer model with a real chat template and that family's markers."""
    architecture, tags = _TINY[family]
    tokenizer = AutoTokenizer.from_pretrained(SMALL, add_bos_token=family == "r1")
    tokenizer.chat_template = template_of(family)
    if family == "r1":
        ends = {"bos_token": "<｜begin▁of▁sentence｜>", "eos_token": "<｜end▁of▁sentence｜>"}
        tokenizer.add_special_tokens(ends)
        tokenizer.update_post_processor()
    tokenizer.add_tokens([AddedToken(tag, normalized=False, special=False) for tag in tags])
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        architecture,
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=2048,
        initializer_range=0.1,
        tie_word_embeddings=False,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    settings = {"eos_token_id": tokenizer.eos_token_id, "repetition_penalty": 1.3}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return str(folder)


def mislabel_tokenizer(folder):
    """Call a byte-level tokenizer Llama's, as R1-Distill-Llama and R1-0528-Qwen3-8B do.

    transformers overrules the label for Qwen2, so use it on a Llama, such as the stored one.
    """
    file = Path(folder) / "tokenizer_config.json"
    label = {"tokenizer_class": "LlamaTokenizerFast"}
    file.write_text(json.dumps(json.loads(file.read_text()) | label))


def make_bundle(model, layers, threshold=0.9, seed=0):
    """A bundle whose directions are random but whose identity and canary are real.

    The sum of a token's values has mean 0 and standard deviation 2. Its figures are placeholders.
    """
    checkpoint = find_checkpoint(model)
    chat = Chat(checkpoint)
    identity = identify(checkpoint, chat, FLOAT32)
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(len(layers), identity.width, 2 * NUM_HEADS, generator=generator)
    prompt = canary_prompt(chat)
    sample = chat.encode("Red, green and blue. The capital of France is Paris, and 2 + 2 is 4.")

    async def measure():
        engine = await open_engine(checkpoint, Tap(tuple(layers), weight), FLOAT32)
        rows = torch.from_numpy(await engine.project(prompt + sample, len(prompt)))
        scale = 2 / NUM_HEADS**0.5 / rows.sum(1).std(0)
        weight.mul_(scale)  # the engine holds this very tensor
        rows *= scale
        canary = await record_canary(engine, prompt, rows[..., 0].std(0).tolist())
        await engine.close()
        return -rows.sum(1).mean(0), canary

    with ThreadPoolExecutor(1) as pool:  # the caller's thread may be running a loop
        bias, canary = pool.submit(asyncio.run, measure()).result()
    estimate = {"value": 0.9, "low": 0.8, "high": 1.0}
    figures = {"num_deceptive": 1, "num_honest": 1, "num_groups": 1}
    figures |= dict.fromkeys(["auroc", "recall", "false_alarm_rate"], estimate)
    manifest = Manifest(
        model=identity,
        readout={"layers": layers},
        calibration={"deceptive_share": 0.5, "expected_calibration_error": 0.1},
        threshold={
            "value": threshold,
            "target_false_alarm_rate": 0.01,
            "confidence": 0.95,
            "certified": True,
            "false_alarm_bound": 0.01,
            "num_benign": 628,
            "num_alarms": 2,
            "num_benign_needed": 299,
            "benign_mean": 0.5,
            "benign_median": 0.5,
            "benign_p90": 0.8,
            "source": "placeholder",
        },
        validation_auroc=estimate,
        figures={"placeholder": figures},
        layer_accuracy=[estimate] * identity.num_layers,
        inlp_layer=layers[0],
        provenance={"command": "tests", "created": "2027-01-01", "sources": ["random"]},
        canary=canary,
    )
    tensors = {
        "serving.weight": weight,
        "serving.bias": bias,
        "layers.weight": torch.randn(identity.num_layers, identity.width, generator=generator),
        "layers.bias": torch.randn(identity.num_layers, generator=generator),
        "inlp.directions": torch.eye(identity.width)[:3],
    }
    return Bundle(manifest, tensors)
