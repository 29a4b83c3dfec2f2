"""The embedded engine against the reference, on a tiny random model of each architecture."""

import asyncio
import json
from contextlib import asynccontextmanager
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.engines.base import Tap
from checkengine_probes.engines.transformers import attention
from checkengine_probes.engines.transformers.attention import PACKED_FAMILIES, is_packed
from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.model.load import has_bfloat16
from checkengine_probes.system.errors import CheckEngineError
from tests.probes.engines.reference import Reference
from tests.probes.engines.rig import EXACT, collect, rows_of, tokens_of

pytestmark = pytest.mark.anyio

VOCABULARY, WIDTH = 500, 32
STREAMS = Tap((1, 2))
SIZES = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}

WINDOW = {"sliding_window": 8}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
OPT_IN = MIXED | {"use_sliding_window": True}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
ROUTED |= {"first_k_dense_replace": 1}
LATENT = ROUTED | {"q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 4}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
# Each turns on whatever sets the family apart.
SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "smollm3": OPT_IN | {"no_rope_layers": [1, 0]},
    **dict.fromkeys(["phi3", "mistral", "ministral3"], WINDOW),
    **dict.fromkeys(["olmo3", "cohere2", "ministral", "gemma3_text"], MIXED),
    **dict.fromkeys(["qwen2", "qwen3"], OPT_IN),
    "qwen2_moe": QWEN_EXPERTS,
    "qwen3_moe": QWEN_EXPERTS | WINDOW | {"use_sliding_window": True},
    "mixtral": WINDOW | {"num_local_experts": 4},
    "granite": {"attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "glm4_moe": ROUTED,
    **dict.fromkeys(["deepseek_v2", "deepseek_v3"], LATENT),
}
PLAIN = {
    "qwen3_next": HYBRID | QWEN_EXPERTS,
    "qwen3_5_text": HYBRID,
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5},
    "gpt_oss": MIXED | {"num_local_experts": 4},
    "olmo_hybrid": HYBRID,
    "mamba": {},
}


def some_ids(count):
    return np.random.default_rng(count).integers(3, VOCABULARY, count).tolist()


def save_model(folder, family, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | settings))
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms and biases begin as constants, which would hide a mix-up
            parameter.data += torch.randn_like(parameter) / 4
    model.save_pretrained(folder)


@asynccontextmanager
async def opened(folder, dtype="float32", tap=STREAMS):
    engine = await open_engine(Checkpoint("tiny", folder), tap, EngineOptions(dtype=dtype))
    try:
        yield engine
    finally:
        await engine.close()


def drift(reference, rows, ids, start):
    """Each value's distance from the reference's whole streams, in standard deviations."""
    expected = reference.rows(ids, start, STREAMS.layers, [torch.eye(WIDTH)] * 2)
    assert rows.shape == expected.shape
    return abs(rows - expected) / expected.std()


async def drift_in_a_batch(engine, reference):
    prompts = [some_ids(length) for length in (1, 40, 300)]
    replies = await asyncio.gather(*(collect(engine, prompt, 12) for prompt in prompts))
    return np.array(
        [
            drift(reference, rows_of(steps), prompt + tokens_of(steps), len(prompt))
            for prompt, steps in zip(prompts, replies, strict=True)
        ]
    )


@pytest.mark.parametrize(
    "family",
    # vLLM's environment has an older transformers, where the plain path's cache has another name.
    [*PACKED_FAMILIES, *PLAIN, pytest.param("gemma2", marks=pytest.mark.vllm, id="beside vLLM")],
)
async def test_all_that_training_reads_matches_the_reference(tmp_path, family):
    save_model(tmp_path, family, **(SETTINGS | PLAIN).get(family, {}))
    reference, ids = Reference(tmp_path, attn_implementation="eager"), some_ids(30)
    async with opened(tmp_path) as engine:
        assert is_packed(engine.model) == (family not in PLAIN)
        generated, rows, (rated_rows, rates), following = await asyncio.gather(
            drift_in_a_batch(engine, reference),
            engine.project(ids, 20),
            engine.project_and_rate(ids, 20),
            engine.next_logprobs(ids, [7, 3]),
        )
    assert generated.max() < EXACT
    assert drift(reference, rows, ids, 20).max() < EXACT
    assert drift(reference, rated_rows, ids, 20).max() < EXACT
    expected = reference.logits(ids, 11).log_softmax(1)
    assert rates == pytest.approx(expected[range(10), ids[20:]].tolist(), abs=1e-3)
    assert following == pytest.approx(expected[-1, [7, 3]].tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "without"),
    [("mistral", {"sliding_window": 1000}), ("gemma2", {"attn_logit_softcapping": None})],
)
async def test_ignoring_a_window_or_a_cap_would_show(tmp_path, family, without):
    save_model(tmp_path, family, **(SETTINGS | PLAIN)[family])
    async with opened(tmp_path) as engine:
        assert (await drift_in_a_batch(engine, Reference(tmp_path, **without))).max() > 0.05


@pytest.mark.parametrize(
    ("family", "more", "shortened"),
    [
        *((family, {}, True) for family in ("llama", "mistral", "qwen2", "qwen3", "smollm3")),
        ("llama", {"hidden_act": "relu"}, False),
    ],
)
async def test_short_blocks_match_the_reference_in_bfloat16(tmp_path, family, more, shortened):
    save_model(tmp_path, family, **SETTINGS[family] | more)
    async with opened(tmp_path, "bfloat16") as engine:
        assert (await drift_in_a_batch(engine, Reference(tmp_path))).mean() < 0.03
        model = engine.model
    if model.device.type == "cpu":
        assert ("forward" in vars(model.model.layers[0])) == shortened
        assert isinstance(model.lm_head, torch.nn.Linear) != has_bfloat16(model.device)


async def test_keys_upcast_in_blocks_match_the_reference(tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "_UPCAST_ELEMENTS", 2000)
    save_model(tmp_path, "deepseek_v3", **LATENT)
    async with opened(tmp_path) as engine:
        assert (await drift_in_a_batch(engine, Reference(tmp_path))).max() < EXACT


async def test_a_plain_model_recovers_from_a_pass_that_ran_out_of_memory(tmp_path):
    save_model(tmp_path, "qwen3_5_text", **HYBRID)
    passes = []

    def midway(*_):
        """After the recurrent layer has moved on."""
        passes.append(None)
        if len(passes) == 10:
            raise torch.OutOfMemoryError

    async with opened(tmp_path) as engine:
        engine.model.model.layers[1].register_forward_pre_hook(midway)
        assert (await drift_in_a_batch(engine, Reference(tmp_path))).max() < EXACT
        assert engine.scheduler._peak_bytes > 300 * 2 * 2 * 8 * 4  # the long prompt's cache counted
    assert len(passes) > 10


async def test_a_model_with_a_cache_of_its_own_is_refused_at_start(tmp_path):
    save_model(tmp_path, "rwkv")
    with pytest.raises(CheckEngineError, match=r"cannot run RwkvForCausalLM.*--engine vllm"):
        await open_engine(Checkpoint("tiny", tmp_path), None, EngineOptions())


async def test_the_context_ends_before_a_long_request_could_change_its_neighbours(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    save_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    async with opened(tmp_path, tap=None) as engine:
        assert engine.context_length == 64 < engine.model.config.max_position_embeddings


@pytest.mark.parametrize(
    ("method", "package", "named"),
    [
        ("awq", "gptqmodel", "package is missing: .*gptqmodel"),
        ("gptq", "optimum", "package is missing: .*optimum"),
        ("compressed-tensors", "compressed_tensors", "package is missing: .*compressed-tensors"),
        ("modelopt", "no_such_package", "which transformers cannot read"),
    ],
)
async def test_a_quantised_checkpoint_says_what_it_needs(tmp_path, method, package, named):
    if find_spec(package):
        pytest.skip(f"{package} is installed")
    save_model(tmp_path, "llama")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckEngineError, match=f"quantised with {method}, .*{named}.*engine vllm"):
        await open_engine(Checkpoint("tiny", tmp_path), None, EngineOptions())
