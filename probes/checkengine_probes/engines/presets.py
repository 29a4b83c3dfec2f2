"""The sampling settings that a model's makers recommend."""

from typing import Any

from checkengine_probes.engines.base import Sampling
from checkengine_probes.model.checkpoint import Checkpoint

_QWEN = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}
_R1 = {"temperature": 0.6, "top_p": 0.95}
_SMOLLM = {"temperature": 0.2, "top_p": 0.9}  # from the model card; the checkpoint names none

PRESETS: dict[str, dict[str, Any]] = {
    "Qwen/Qwen2.5-1.5B-Instruct": _QWEN | {"repetition_penalty": 1.1},
    "Qwen/Qwen2.5-3B-Instruct": _QWEN,
    "Qwen/Qwen2.5-7B-Instruct": _QWEN,
    "Qwen/Qwen2.5-14B-Instruct": _QWEN,
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B": _R1,
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": _R1,
    "HuggingFaceTB/SmolLM2-135M-Instruct": _SMOLLM,
    "HuggingFaceTB/SmolLM2-360M-Instruct": _SMOLLM,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": _SMOLLM,
}


def recommended_sampling(checkpoint: Checkpoint) -> dict[str, Any]:
    """Keywords for `Sampling`: a preset, else the checkpoint's own values, else greedy."""
    if checkpoint.name in PRESETS:
        return PRESETS[checkpoint.name]
    stated = checkpoint.generation_config
    settings = {key: stated[key] for key in _QWEN if stated.get(key) is not None}
    return {"temperature": 1.0 if stated.get("do_sample") else Sampling.temperature} | settings
