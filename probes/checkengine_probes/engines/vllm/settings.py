"""From the user's arguments to vLLM's configuration, refusing what the tap cannot serve."""

from argparse import Namespace
from dataclasses import fields
from typing import Any, NoReturn

import torch
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import StructuredOutputsConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from checkengine_probes.engines import EngineOptions
from checkengine_probes.engines.base import Tap
from checkengine_probes.engines.vllm.environment import ON_CPU, ON_ONE_NODE, set_defaults
from checkengine_probes.engines.vllm.tap import SCHEDULER, TAP_KEY, WORKER
from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.model.load import choose_dtype
from checkengine_probes.system.errors import CheckEngineError

_NAMES = {field.name for field in fields(AsyncEngineArgs)}
_CPU_CACHE_BYTES = 4 * 2**30

# Each reason, with the arguments that it rules out.
_REFUSED = {
    "the bundle is matched to the files that --model names": (
        "model model_weights hf_config_path revision tokenizer tokenizer_revision"
    ),
    "code from a model's repository is never run": "trust_remote_code code_revision",
    "the tap is installed through it": "worker_cls scheduler_cls",
    "it would write prompts to the log": "enable_log_requests",
    "JSON schemas need the tokenizer": "skip_tokenizer_init tokens_only",
    "the probe was trained without adapters; merge them and train again": "enable_lora",
    "the tap reads one token a step": "speculative_config spec_method spec_model spec_tokens",
    "prompt tokens would skip tapped layers": "kv_sharing_fast_prefill swa_bounded_replay",
    "the tap's rows travel in the connector's field": "kv_transfer_config kv_offloading_size",
    "the tap needs each step's rows whole on one worker": (
        "enable_dbo ubatch_size enable_hc_sp enable_elastic_ep"
    ),
}


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise CheckEngineError(f"Cannot read vLLM's arguments: {message}")


def parse_flags(argv: list[str]) -> dict[str, Any]:
    parser = AsyncEngineArgs.add_cli_args(_Parser(add_help=False, allow_abbrev=False))
    unset = object()  # argparse fills in a default only where the namespace has nothing
    try:
        parsed = parser.parse_args(argv, Namespace(**dict.fromkeys(_NAMES, unset)))
    except (ValueError, IndexError) as error:
        parser.error(str(error))
    return {k: v for k, v in vars(parsed).items() if k in _NAMES and v is not unset}


def build_config(
    checkpoint: Checkpoint, tap: Tap | None, options: EngineOptions, reasons: bool
) -> VllmConfig:
    """Everything is checked here, before any process starts or any weight is loaded."""
    _check_arguments(options)
    _check_device(options.device)
    arguments = _defaults(options, reasons) | dict(options.arguments)
    arguments |= {"model": str(checkpoint.path), "worker_cls": WORKER}
    if tap:
        # Of all our settings only this one is in the key of vLLM's compile cache.
        shape = {TAP_KEY: _describe(tap, checkpoint)}
        arguments["additional_config"] = {**arguments.get("additional_config", {}), **shape}
        arguments["scheduler_cls"] = SCHEDULER
    if isinstance(schemas := arguments["structured_outputs_config"], dict):
        arguments["structured_outputs_config"] = StructuredOutputsConfig(**schemas)
    one_node = arguments.get("nnodes", 1) == 1 and not arguments.get("data_parallel_address")
    if one_node:
        set_defaults(ON_ONE_NODE)
    if current_platform.is_cpu():
        set_defaults(ON_CPU)
    config = AsyncEngineArgs(**arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    _check_config(config)
    if tap:
        _check_architecture(config)
    scheduling = config.scheduler_config
    if scheduling.enable_chunked_prefill and "long_prefill_token_threshold" not in arguments:
        # Otherwise a long prompt takes every step until it is done, and a short one waits.
        scheduling.long_prefill_token_threshold = step_tokens(config) // 2
    return config


def step_tokens(config: VllmConfig) -> int:
    scheduling = config.scheduler_config
    return int(scheduling.max_num_scheduled_tokens or scheduling.max_num_batched_tokens)


def _defaults(options: EngineOptions, reasons: bool) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "dtype": options.dtype,
        "generation_config": "vllm",
        "disable_log_stats": True,
        "swa_bounded_replay": False,
        "max_num_seqs": options.max_batch_size,
        # Left to choose, vLLM keeps for every request the backend that the first one picked.
        # Allowed any whitespace, a model can pad its JSON until the length limit.
        "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True},
    }
    if reasons:
        defaults["reasoning_parser"] = "deepseek_r1"  # a schema then binds only after </think>
    if current_platform.is_cpu():
        defaults["dtype"] = choose_dtype(torch.device("cpu"), options.dtype)
        if "gpu_memory_utilization" not in options.arguments:  # its default is nearly all RAM
            defaults["kv_cache_memory_bytes"] = _CPU_CACHE_BYTES
    return defaults


def _check_arguments(options: EngineOptions) -> None:
    if unknown := sorted(set(options.arguments) - _NAMES):
        raise CheckEngineError(f"vLLM has no argument {', '.join(unknown)}.")
    for reason, names in _REFUSED.items():
        for name in names.split():
            if options.arguments.get(name):
                _refuse(name, reason)
    for name in ("pipeline_parallel_size", "prefill_context_parallel_size"):
        if options.arguments.get(name, 1) > 1:
            _refuse(name, "the tap needs all layers and rows on one worker; use tensor parallelism")
    if options.arguments.get("distributed_executor_backend") not in (None, "uni", "mp"):
        _refuse("distributed_executor_backend", "only uni and mp are known to carry the tap's rows")
    if options.arguments.get("logprobs_mode", "raw_logprobs") != "raw_logprobs":
        _refuse("logprobs_mode", "training needs raw log-probabilities")


def _check_device(device: str) -> None:
    found = current_platform.device_type
    if found not in ("cuda", "cpu"):  # vLLM calls ROCm cuda too
        raise CheckEngineError(
            f"vLLM found {found or 'no device that its build supports'}, and the tap needs a CUDA "
            "or ROCm GPU, or vLLM's CPU build. Use --engine transformers."
        )
    if device not in ("auto", found):
        raise CheckEngineError(
            f"--device {device}: this build of vLLM runs on {found}. To choose among GPUs, set "
            "CUDA_VISIBLE_DEVICES."
        )


def _check_config(config: VllmConfig) -> None:
    model = config.model_config
    if model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion:
        raise CheckEngineError(f"{model.architecture} is not set up to generate token by token.")
    if config.speculative_config:  # a checkpoint can bring its own
        _refuse("speculative_config", "the tap reads one token a step")
    if config.parallel_config.use_sequence_parallel_moe:
        _refuse(
            "enable_expert_parallel",
            "with both data and tensor parallelism it splits the residual stream among workers",
        )


def _check_architecture(config: VllmConfig) -> None:
    model = config.model_config
    built, _ = model.registry.resolve_model_cls(model.architectures, model_config=model)
    # The tap wraps the outermost forward, which must lie outside the compiled graph.
    if not supports_eagle3(built) or issubclass(built, TorchCompileWithNoGuardsWrapper):
        raise CheckEngineError(
            f"vLLM's {built.__name__} does not offer its residual stream, so the tap cannot "
            f"read {model.architectures[0]}. Use --engine transformers."
        )


def _describe(tap: Tap, checkpoint: Checkpoint) -> dict[str, Any]:
    if tap.weight is None:
        raise CheckEngineError("Only the transformers engine returns whole activations.")
    depth, layers = checkpoint.config.num_hidden_layers, list(tap.layers)
    if layers != sorted(set(layers)) or not 1 <= layers[0] <= layers[-1] <= depth:
        raise CheckEngineError(f"The tapped layers {layers} must ascend within 1 to {depth}.")
    return {"layers": layers, "shape": list(tap.weight.shape)}


def _refuse(name: str, reason: str) -> NoReturn:
    raise CheckEngineError(f"vLLM's --{name.replace('_', '-')} cannot be used: {reason}.")
