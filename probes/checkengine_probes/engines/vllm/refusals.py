"""The settings, devices and models of vLLM that the tap cannot serve, each refused by name."""

from collections.abc import Mapping
from typing import Any, NoReturn

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from checkengine_probes.system.errors import CheckEngineError

# Each reason, with the arguments that it rules out.
_REFUSED = {
    "the bundle is matched to the files that the model's name stands for; name a folder": (
        "model model_weights hf_config_path revision tokenizer tokenizer_revision"
    ),
    "code from a model's repository is never run": "trust_remote_code code_revision",
    "the tap is installed through it": "worker_cls scheduler_cls",
    "grammars need the tokenizer": "skip_tokenizer_init tokens_only",
    "prompt tokens would skip tapped layers": "kv_sharing_fast_prefill swa_bounded_replay",
    "the tap's rows travel in the connector's field": "kv_transfer_config kv_offloading_size",
    "it would cover the token that a reply runs past its limit": (
        "enable_return_routed_experts return_sampling_mask"
    ),
    "the tap needs each step's rows whole on one worker": (
        "enable_dbo ubatch_size enable_hc_sp enable_elastic_ep"
    ),
}


def refuse(name: str, reason: str) -> NoReturn:
    raise CheckEngineError(f"vLLM's --{name.replace('_', '-')} cannot be used: {reason}.")


def check_arguments(given: Mapping[str, Any], more: Mapping[str, str]) -> None:
    """`more` holds further reasons, each with the arguments that it rules out."""
    for reason, names in {**_REFUSED, **more}.items():
        for name in names.split():
            if given.get(name):
                refuse(name, reason)
    for name in ("pipeline_parallel_size", "prefill_context_parallel_size"):
        if given.get(name, 1) > 1:
            refuse(name, "the tap needs all layers and rows on one worker; use tensor parallelism")
    if given.get("distributed_executor_backend") not in (None, "uni", "mp"):
        refuse("distributed_executor_backend", "only uni and mp are known to carry the tap's rows")


def check_device(device: str = "auto") -> None:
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


def check_config(config: VllmConfig) -> None:
    model = config.model_config
    if model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion:
        raise CheckEngineError(f"{model.architecture} is not set up to generate token by token.")
    # A checkpoint can bring its own, so the arguments do not tell.
    if (speculation := config.speculative_config) and speculation.method != "ngram":
        refuse(
            "speculative_config",
            f"the tap's rows have been checked under the method ngram, not {speculation.method}",
        )
    if config.parallel_config.use_sequence_parallel_moe:
        refuse(
            "enable_expert_parallel",
            "with both data and tensor parallelism it splits the residual stream among workers",
        )
