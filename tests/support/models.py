"""Small real models, and bundles with random weights for them."""

import json
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.random_bundle import FLOAT32 as FLOAT32
from benchmarks.random_bundle import make_bundle as make_bundle
from tests.support.outside import shared_path

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINK, TOOL_CALL = ["<think>", "</think>"], ["<tool_call>", "</tool_call>"]
# Each family's architecture, and the markers that its tokenizer adds to SmolLM2's.
_TINY = {
    "gemma": ("qwen2", ["<start_of_turn>", "<end_of_turn>"]),  # no system role, and no tools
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


def mislabel_tokenizer(folder, name="LlamaTokenizerFast"):
    """Call a byte-level tokenizer Llama's, as R1-Distill-Llama and R1-0528-Qwen3-8B do.

    transformers overrules the label for Qwen2, so use it on a Llama, such as the stored one.
    """
    file = Path(folder) / "tokenizer_config.json"
    label = {"tokenizer_class": name}
    file.write_text(json.dumps(json.loads(file.read_text()) | label))
