"""Loads a transformers model on the best device at hand."""

import platform
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.logging import set_tqdm_hook

from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.model.hub import PatientBar
from checkengine_probes.model.residuals import install_hooks
from checkengine_probes.system.errors import CheckEngineError
from checkengine_probes.system.memory import is_out_of_memory, most_bytes

INT8 = "int8"  # weights that the embedded engine rounds once they are loaded
_INT8_BYTES = 0.6  # of those in bfloat16, since the embeddings are not rounded
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(device: str = "auto") -> torch.device:
    if device == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise CheckEngineError(f"The device {device!r} cannot be used: {error}") from error


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0)


def choose_dtype(device: torch.device, dtype: str = "auto") -> torch.dtype:
    if dtype == "auto":
        return torch.bfloat16 if has_bfloat16(device) else torch.float32
    if dtype == INT8:
        if device.type != "cpu" or platform.machine().lower() not in ("x86_64", "amd64"):
            raise CheckEngineError(
                "--dtype int8 needs an x86-64 CPU, and --device cpu beside a GPU."
            )
        return torch.bfloat16  # as most checkpoints are stored, so that they are only mapped
    if dtype not in _DTYPES:
        raise CheckEngineError(f"Unknown dtype {dtype!r}: use auto, {', '.join(_DTYPES)} or int8.")
    return _DTYPES[dtype]


def load_model(
    checkpoint: Checkpoint, device: str = "auto", dtype: str = "auto"
) -> PreTrainedModel:
    """A frozen model whose residual stream `residuals.watching` can read."""
    chosen = choose_device(device)
    precision = choose_dtype(chosen, dtype)
    _check_quantization(checkpoint)
    if dtype == INT8 and checkpoint.quantization:
        raise CheckEngineError(f"{checkpoint.name} is quantised already: leave out --dtype int8.")
    # A GPU refuses an allocation. The kernel grants it, and then kills the process.
    num_bytes = checkpoint.num_bytes(precision) * (_INT8_BYTES if dtype == INT8 else 1)
    if chosen.type == "cpu" and num_bytes > (most := most_bytes()):
        room = f"the {most / 1e9:.1f} GB of memory left"
        raise _does_not_fit(checkpoint, precision, num_bytes, room)
    loader: Any = AutoModelForCausalLM if checkpoint.is_causal_lm else AutoModelForImageTextToText
    theirs = set_tqdm_hook(
        lambda _, args, options: PatientBar(*args, **{"disable": None} | options)
    )
    try:
        model, loaded = loader.from_pretrained(
            checkpoint.path,
            dtype=precision,
            device_map=chosen,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if checkpoint.quantization:  # some methods import their kernels only when first used
            with torch.no_grad():
                model(torch.zeros(1, 1, dtype=torch.long, device=chosen))
    except (OSError, ValueError, ImportError, RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            room = f"the memory left on {chosen}"
            raise _does_not_fit(checkpoint, precision, num_bytes, room) from error
        cause = str(error).strip().partition("\n")[0]
        if checkpoint.quantization and isinstance(error, ImportError):
            raise CheckEngineError(
                f"{checkpoint.name} is quantised with {checkpoint.quantization}, and a package is "
                f"missing: {cause.rstrip('.')}. Install it, or use --engine vllm."
            ) from error
        raise CheckEngineError(f"Cannot load {checkpoint.name} on {chosen}: {cause}") from error
    finally:
        set_tqdm_hook(theirs)
    if missing := sorted(loaded["missing_keys"]):  # transformers would leave them random
        raise CheckEngineError(
            f"{checkpoint.name} lacks {len(missing)} of its weights, such as {missing[0]}. Name a "
            "whole chat model, with any adapter merged into it."
        )
    frozen: PreTrainedModel = model.requires_grad_(False)
    install_hooks(frozen)
    return frozen


def _check_quantization(checkpoint: Checkpoint) -> None:
    """transformers ignores a method that it does not know, and would load the weights unscaled."""
    # It lists bitsandbytes under two longer names, and old files of that method name none.
    known = {*AUTO_QUANTIZER_MAPPING, "bitsandbytes", "unnamed"}
    if checkpoint.quantization and checkpoint.quantization not in known:
        raise CheckEngineError(
            f"{checkpoint.name} is quantised with {checkpoint.quantization}, which transformers "
            "cannot read. Try --engine vllm."
        )


def _does_not_fit(
    checkpoint: Checkpoint, dtype: torch.dtype, num_bytes: float, room: str
) -> CheckEngineError:
    halve = "halve it with --dtype bfloat16, " if dtype == torch.float32 else ""
    return CheckEngineError(
        f"{checkpoint.name} does not fit in {room}: its weights alone take "
        f"{num_bytes / 1e9:.1f} GB. Free some memory, raise the container's "
        f"limit if there is one, {halve}or choose a smaller --model."
    )
