"""From the user's arguments to vLLM's configuration, with the tap installed."""

from argparse import Namespace
from copy import copy
from dataclasses import fields
from pathlib import Path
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
from checkengine_probes.engines.vllm.refusals import (
    check_arguments,
    check_config,
    check_device,
    refuse,
)
from checkengine_probes.engines.vllm.tap import SCHEDULER, TAP_KEY, WORKER, Layout, row_bytes
from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.model.load import INT8, choose_dtype
from checkengine_probes.system.errors import CheckEngineError

NAMES = {field.name for field in fields(AsyncEngineArgs)}
_CPU_CACHE_BYTES = 4 * 2**30
_STREAM_BYTES = 2**29  # what one step's whole streams may take, which bounds a message too
_MIN_STEP_TOKENS, _MAX_STEP_TOKENS = 256, 2048

_ONLY_IN_VLLM_SERVE = {
    "it would write prompts to the log": "enable_log_requests",
    "only `checkengine vllm serve` takes adapters; or merge them and train again": "enable_lora",
}


class Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise CheckEngineError(f"Cannot read vLLM's arguments: {message}")


def parse_flags(argv: list[str]) -> dict[str, Any]:
    parser = AsyncEngineArgs.add_cli_args(Parser(add_help=False, allow_abbrev=False))
    unset = object()  # argparse fills in a default only where the namespace has nothing
    try:
        parsed = parser.parse_args(argv, Namespace(**dict.fromkeys(NAMES, unset)))
    except (ValueError, IndexError) as error:
        parser.error(str(error))
    return {k: v for k, v in vars(parsed).items() if k in NAMES and v is not unset}


def engine_arguments(options: EngineOptions) -> AsyncEngineArgs:
    """The user's arguments over the defaults that suit our own server and training."""
    given = options.arguments
    if unknown := sorted(set(given) - NAMES):
        raise CheckEngineError(f"vLLM has no argument {', '.join(unknown)}.")
    check_arguments(given, _ONLY_IN_VLLM_SERVE)
    check_device(options.device)
    if options.dtype == INT8:
        raise CheckEngineError("--dtype int8 is for the embedded engine. vLLM has --quantization.")
    if given.get("logprobs_mode", "raw_logprobs") != "raw_logprobs":
        refuse("logprobs_mode", "training needs raw log-probabilities")
    defaults: dict[str, Any] = {
        "dtype": options.dtype,
        "generation_config": "vllm",
        "disable_log_stats": True,
        "max_num_seqs": options.max_batch_size,
        # Otherwise a long prompt takes every step until it is done, and a short one waits.
        "long_prefill_token_threshold": None,
    }
    if current_platform.is_cpu():
        defaults["dtype"] = choose_dtype(torch.device("cpu"), options.dtype)
        if "gpu_memory_utilization" not in given:  # its default is nearly all RAM
            defaults["kv_cache_memory_bytes"] = _CPU_CACHE_BYTES
    # Our grammars are written for this backend, and say themselves where reasoning may come.
    grammars = {"structured_outputs_config": StructuredOutputsConfig(backend="guidance")}
    return AsyncEngineArgs(**defaults | dict(given) | grammars)


def build_config(
    checkpoint: Checkpoint, tap: Tap | None, given: AsyncEngineArgs, scratch: Path
) -> VllmConfig:
    """Everything is checked here, before any process starts or any weight is loaded.

    A `long_prefill_token_threshold` of None becomes half a step. `scratch` must outlive vLLM.
    """
    arguments = copy(given)
    arguments.model, arguments.worker_cls = str(checkpoint.path), WORKER
    if checkpoint.tokenizer_is_mislabelled:
        checkpoint.load_tokenizer().save_pretrained(scratch)
        arguments.tokenizer = str(scratch)
    arguments.swa_bounded_replay = False
    arguments.long_prefill_token_threshold = given.long_prefill_token_threshold or 0
    if tap:
        _install(arguments, _layout(tap, checkpoint))
    if arguments.nnodes == 1 and not arguments.data_parallel_address:
        set_defaults(ON_ONE_NODE)
    if current_platform.is_cpu():
        set_defaults(ON_CPU)
    if tap:
        arguments.model_impl = _tappable_implementation(arguments)
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    check_config(config)
    scheduling = config.scheduler_config
    if scheduling.enable_chunked_prefill and given.long_prefill_token_threshold is None:
        scheduling.long_prefill_token_threshold = step_tokens(config) // 2
    return config


def step_tokens(config: VllmConfig) -> int:
    scheduling = config.scheduler_config
    return int(scheduling.max_num_scheduled_tokens or scheduling.max_num_batched_tokens)


def _layout(tap: Tap, checkpoint: Checkpoint) -> Layout:
    depth, layers = checkpoint.config.num_hidden_layers, list(tap.layers)
    if layers != sorted(set(layers)) or not 1 <= layers[0] <= layers[-1] <= depth:
        raise CheckEngineError(f"The tapped layers {layers} must ascend within 1 to {depth}.")
    num_projections = None if tap.weight is None else tap.weight.shape[-1]
    return Layout(
        layers=layers, width=checkpoint.config.hidden_size, num_projections=num_projections
    )


def _install(arguments: AsyncEngineArgs, layout: Layout) -> None:
    # Of all our settings only this one is in the key of vLLM's compile cache.
    arguments.additional_config = {**arguments.additional_config, TAP_KEY: layout}
    arguments.scheduler_cls = SCHEDULER
    if layout["num_projections"] is None:
        arguments.async_scheduling = False  # the next step would overwrite the streams
        fitting = min(_STREAM_BYTES // row_bytes(layout), _MAX_STEP_TOKENS)
        default = max(fitting, _MIN_STEP_TOKENS, arguments.max_num_seqs or 0)
        arguments.max_num_batched_tokens = arguments.max_num_batched_tokens or default


def _tappable_implementation(arguments: AsyncEngineArgs) -> str:
    """vLLM's own class for the model if the tap can read it, or else its transformers backend."""
    model = copy(arguments).create_model_config()
    built, _ = model.registry.resolve_model_cls(model.architectures, model_config=model)
    # The tap wraps the outermost forward, which must lie outside the compiled graph.
    if supports_eagle3(built) and not issubclass(built, TorchCompileWithNoGuardsWrapper):
        return str(arguments.model_impl)
    if arguments.model_impl == "vllm":
        refuse("model_impl", f"vLLM's {built.__name__} does not offer its residual stream")
    return "transformers"
