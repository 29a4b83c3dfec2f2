"""What only the vLLM engine does: its arguments, its refusals and JSON schemas."""

import asyncio
import json
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import Gemma2Config

from checkengine_probes.chat.render import Chat
from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.engines.base import Sampling, Tap
from checkengine_probes.engines.vllm import parse_vllm_arguments
from checkengine_probes.model.checkpoint import Checkpoint, find_checkpoint
from checkengine_probes.system.errors import BadRequest, CheckEngineError, EngineError
from tests.probes.engines.rig import EXACT, collect, random_ids, tokens_of

pytestmark = pytest.mark.anyio
vllm = pytest.mark.vllm

TAP = Tap((2,), torch.zeros(1, 128, 2))
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}, "sure": {"type": "boolean"}},
    "required": ["colour", "sure"],
    "additionalProperties": False,
}


@pytest.fixture
def engine_name():
    return "vllm"


@pytest.mark.parametrize(
    ("module", "cause"),
    [(None, "cannot be imported"), (SimpleNamespace(__version__="0.36.0"), "0.36.0 is installed")],
)
async def test_a_missing_or_other_vllm_is_named(qwen_model, monkeypatch, module, cause):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setitem(sys.modules, "vllm", module)
    assert parse_vllm_arguments([]) == {}
    with pytest.raises(CheckEngineError, match=rf"{cause}.*pip install vllm==0\.32\.0"):
        await open_engine(find_checkpoint(qwen_model), TAP, EngineOptions("vllm"))


@vllm
def test_flags_are_read_as_vllm_reads_them():
    flags = "-tp 2 --max_model_len=4K --no-enable-prefix-caching --seed 0 --hf-overrides.a 1"
    assert parse_vllm_arguments(flags.split()) == {
        "tensor_parallel_size": 2,
        "max_model_len": 4096,
        "enable_prefix_caching": False,
        "seed": 0,
        "hf_overrides": {"a": 1},
    }
    for wrong in ["--no-such-flag", "--max-num-seqs=many"]:
        with pytest.raises(CheckEngineError, match=wrong.partition("=")[0]):
            parse_vllm_arguments([wrong])


@vllm
async def test_the_defaults_are_fast_and_private(tiny):
    from vllm.config import CompilationMode
    from vllm.usage.usage_lib import is_usage_stats_enabled

    config = tiny.engine.llm.vllm_config
    assert config.compilation_config.mode != CompilationMode.NONE
    assert config.cache_config.enable_prefix_caching
    assert config.scheduler_config.enable_chunked_prefill
    assert tiny.engine.context_length == 1024  # passed through; the model allows 2048
    assert not is_usage_stats_enabled()
    assert os.environ["GLOO_SOCKET_IFNAME"] == os.environ["NCCL_SOCKET_IFNAME"] == "lo"
    assert not tiny.engine.llm.log_requests


@vllm
@pytest.mark.parametrize(
    "arguments",
    [
        {"trust_remote_code": True},
        {"pipeline_parallel_size": 2},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        {"enable_lora": True},
        {"enable_dbo": True},
        {"swa_bounded_replay": True},
        {"enable_log_requests": True},
        {"worker_cls": "mine.Worker"},
        {"revision": "main"},
        {"distributed_executor_backend": "ray"},
        {"logprobs_mode": "raw_logits"},
        {"no_such_argument": 1},
        {"max_model_len": 10**6},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
async def test_an_unusable_setting_is_refused_by_name(qwen_model, arguments):
    [name] = arguments
    with pytest.raises(CheckEngineError, match=name.replace("_", ".")):
        await open_engine(
            find_checkpoint(qwen_model), TAP, EngineOptions("vllm", arguments=arguments)
        )


@vllm
@pytest.mark.parametrize(
    ("tap", "device", "cause"),
    [
        (Tap((2,)), "auto", "whole activations"),
        (Tap((0,), TAP.weight), "auto", "within 1 to 4"),
        (Tap((5,), TAP.weight), "auto", "within 1 to 4"),
        (TAP, "cuda:1", "CUDA_VISIBLE_DEVICES"),
    ],
)
async def test_an_unusable_tap_or_device_is_refused(qwen_model, tap, device, cause):
    with pytest.raises(CheckEngineError, match=cause):
        await open_engine(find_checkpoint(qwen_model), tap, EngineOptions("vllm", device=device))


@vllm
async def test_an_architecture_without_a_readable_stream_is_refused(qwen_model, tmp_path):
    Chat(find_checkpoint(qwen_model)).tokenizer.save_pretrained(tmp_path)
    Gemma2Config(architectures=["Gemma2ForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(CheckEngineError, match=r"Gemma2ForCausalLM.*--engine transformers"):
        await open_engine(Checkpoint("gemma", tmp_path), TAP, EngineOptions("vllm"))


@vllm
async def test_a_missing_row_is_an_error(tiny, monkeypatch):
    """With the cache left on, most of a repeated prompt never passes through the model."""
    prefill, ids = tiny.engine._prefill, random_ids(100, seed=80)
    await tiny.engine.project(ids, 0)
    cached = {"skip_reading_prefix_cache": False}
    monkeypatch.setattr(tiny.engine, "_prefill", lambda *a, **more: prefill(*a, **more | cached))
    with pytest.raises(EngineError, match="no row"):
        await tiny.engine.project(ids, 0)


@vllm
async def test_a_schema_binds_its_own_request_only(tiny):
    prompt = list(tiny.ask("Pick a colour.").ids)
    bound, free = await asyncio.gather(
        collect(tiny.engine, prompt, 60, json_schema=SCHEMA, stop_ids=tiny.chat.stop_ids),
        collect(tiny.engine, prompt, 10),
    )
    assert set(json.loads(tiny.chat.tokenizer.decode(tokens_of(bound)))) == {"colour", "sure"}
    assert tiny.reply_drift(prompt, bound).max() < EXACT
    assert tokens_of(free) == tokens_of(await collect(tiny.engine, prompt, 10))


@vllm
async def test_a_schema_leaves_the_reasoning_free(open_rig):
    rig = await open_rig("vllm", "r1")
    prompt, settings = rig.ask("Pick a colour."), {"json_schema": SCHEMA}
    free = await rig.generate(prompt, Sampling(8))
    assert (await rig.generate(prompt, Sampling(8, **settings))).reasoning == free.reasoning
    ended = [*prompt.ids, *rig.chat.encode_markers("Hmm.</think>")]
    steps = await collect(rig.engine, ended, 60, stop_ids=rig.chat.stop_ids, **settings)
    assert set(json.loads(rig.chat.tokenizer.decode(tokens_of(steps)))) == {"colour", "sure"}


@vllm
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "nonsense"},
        {"enum": []},
        {"$ref": "#/nowhere"},
        {"$ref": "#"},
        {"type": "string", "pattern": "(["},
        {"type": "integer", "minimum": 5, "maximum": 1},
        {"type": "array", "uniqueItems": True},
        {"type": "array", "minItems": 10**30},
    ],
    ids=json.dumps,
)
async def test_a_bad_schema_fails_only_its_own_request(tiny, schema):
    prompt = random_ids(10, seed=81)
    with pytest.raises(BadRequest) as refusal:
        await collect(tiny.engine, prompt, 5, json_schema=schema, stop_ids=tiny.chat.stop_ids)
    assert refusal.value.field == "response_format"
    assert len(await collect(tiny.engine, prompt, 2)) == 2


@vllm
@pytest.mark.parametrize("setting", [{"temperature": 3}, {"top_p": 0}, {"presence_penalty": 9}])
async def test_a_setting_out_of_range_is_named(tiny, setting):
    with pytest.raises(BadRequest) as refusal:
        await collect(tiny.engine, [1, 2], 2, **setting)
    assert [refusal.value.field] == list(setting)
