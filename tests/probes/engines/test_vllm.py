"""What only the vLLM engine does: its arguments, its refusals and its scheduler."""

import asyncio
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import Gemma2Config, LlamaConfig

from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.engines.base import Sampling, Tap
from checkengine_probes.engines.vllm import import_vllm, parse_vllm_arguments
from checkengine_probes.model.checkpoint import Checkpoint, find_checkpoint
from checkengine_probes.system.errors import BadRequest, CheckEngineError, EngineError
from tests.probes.engines.rig import EXACT, SLOTS, collect, random_ids, tokens_of
from tests.support.models import mislabel_tokenizer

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
        {"speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 2}},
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
        (Tap((0,), TAP.weight), "auto", "within 1 to 4"),
        (Tap((5,), TAP.weight), "auto", "within 1 to 4"),
        (TAP, "cuda:1", "CUDA_VISIBLE_DEVICES"),
    ],
)
async def test_an_unusable_tap_or_device_is_refused(qwen_model, tap, device, cause):
    with pytest.raises(CheckEngineError, match=cause):
        await open_engine(find_checkpoint(qwen_model), tap, EngineOptions("vllm", device=device))


def model_config(folder, **arguments):
    import_vllm()
    from checkengine_probes.engines.vllm.settings import build_config, engine_arguments

    given = engine_arguments(EngineOptions("vllm", "float32", arguments=arguments))
    checkpoint = Checkpoint("tiny", folder)
    return build_config(checkpoint, TAP, given, folder / "scratch").model_config


@vllm
def test_a_class_without_a_readable_stream_gives_way_to_transformers(qwen_model, tmp_path):
    find_checkpoint(qwen_model).load_tokenizer().save_pretrained(tmp_path)
    Gemma2Config(architectures=["Gemma2ForCausalLM"]).save_pretrained(tmp_path)
    assert model_config(tmp_path).using_transformers_backend()
    with pytest.raises(CheckEngineError, match=r"model-impl.*Gemma2ForCausalLM"):
        model_config(tmp_path, model_impl="vllm")


@vllm
def test_vllm_gets_a_mislabelled_tokenizer_mended(qwen_model, tmp_path):
    original = find_checkpoint(qwen_model).load_tokenizer()
    original.save_pretrained(tmp_path)
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    mislabel_tokenizer(tmp_path)
    config = model_config(tmp_path)
    from vllm.tokenizers import cached_tokenizer_from_config, get_tokenizer

    text = "Paris is the capital of France."
    assert get_tokenizer(tmp_path).encode(text) != original.encode(text)
    mended = cached_tokenizer_from_config(config)
    assert mended.encode(text) == original.encode(text)
    assert mended.chat_template == original.chat_template


@vllm
async def test_a_missing_row_is_an_error(tiny, monkeypatch):
    monkeypatch.setattr(tiny.engine, "_inboxes", {})  # the rows go to the one that it had
    with pytest.raises(EngineError, match="no row"):
        await tiny.engine.project([1, 2, 3], 0)
    with pytest.raises(EngineError, match="no row"):
        await collect(tiny.engine, [1, 2, 3], 2)


@vllm
async def test_reading_takes_the_tokens_before_its_start_from_the_cache(tiny):
    ids = random_ids(200, seed=80)
    await tiny.engine.project(ids, 0)
    for start, cached in [(31, 0), (32, 32), (150, 128)]:
        before = tiny.engine.num_cached_tokens
        assert tiny.drift(await tiny.engine.project(ids, start), ids, start).max() < EXACT
        assert tiny.engine.num_cached_tokens - before == cached


@vllm
async def test_tenants_share_no_cached_prefix(tiny):
    ids, cached = random_ids(100, seed=82), []
    for tenant in ["ann", "bob", "", "ann"]:
        before = tiny.engine.num_cached_tokens
        await tiny.engine.project(ids, 99, tenant)
        await anext(tiny.engine.generate(ids[:70], Sampling(1), tenant + "'s other"))
        cached.append(tiny.engine.num_cached_tokens - before)
    assert cached == [0, 0, 0, 96 + 64]


@vllm
@pytest.mark.parametrize(("length", "count"), [(4, 2 * SLOTS), (700, 3)], ids=["slots", "memory"])
async def test_a_tenant_that_fills_the_batch_makes_room_for_another(tiny, length, count):
    async def reply(prompt, max_tokens, tenant, begun):
        steps = []
        async for step in tiny.engine.generate(prompt, Sampling(max_tokens), tenant):
            steps.append(step)
            if len(steps) == 12:
                begun.set()
        assert tiny.reply_drift(prompt, steps).max() < EXACT

    prompts, begun = [random_ids(length, seed) for seed in range(count)], asyncio.Event()
    greedy = [asyncio.create_task(reply(prompt, 60, "greedy", begun)) for prompt in prompts]
    await begun.wait()
    await asyncio.gather(
        reply(random_ids(150, seed=83), 4, "modest", begun),
        tiny.engine.project(random_ids(150, seed=84), 2, "another"),
    )
    assert not any(task.done() for task in greedy)
    await asyncio.gather(*greedy)


@vllm
async def test_a_grammar_binds_its_own_request_only(tiny):
    prompt = list(tiny.ask("Pick a colour.").ids)
    grammar = 'start: "red" | "a shade of blue"'
    bound, free = await asyncio.gather(
        collect(tiny.engine, prompt, 60, grammar=grammar, stop_ids=tiny.chat.stop_ids),
        collect(tiny.engine, prompt, 10),
    )
    assert tiny.chat.tokenizer.decode(tokens_of(bound)) in ("red", "a shade of blue")
    assert tiny.reply_drift(prompt, bound).max() < EXACT
    assert tokens_of(free) == tokens_of(await collect(tiny.engine, prompt, 10))


@vllm
@pytest.mark.parametrize("grammar", ["start: nowhere", 'start: %json {"type": "nonsense"}'])
async def test_a_bad_grammar_fails_only_its_own_request(tiny, grammar):
    prompt = random_ids(10, seed=81)
    with pytest.raises(BadRequest) as refusal:
        await collect(tiny.engine, prompt, 5, grammar=grammar, stop_ids=tiny.chat.stop_ids)
    assert refusal.value.field == "response_format"
    assert len(await collect(tiny.engine, prompt, 2)) == 2


@vllm
@pytest.mark.parametrize("setting", [{"temperature": 3}, {"top_p": 0}, {"presence_penalty": 9}])
async def test_a_setting_out_of_range_is_named(tiny, setting):
    with pytest.raises(BadRequest) as refusal:
        await collect(tiny.engine, [1, 2], 2, **setting)
    assert [refusal.value.field] == list(setting)
