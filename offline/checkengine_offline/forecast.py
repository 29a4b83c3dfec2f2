"""A rough forecast of a run's time and disk, made before the model is loaded."""

import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import torch

from checkengine_offline.model.runner import ModelRunner
from checkengine_probes.engines import EngineOptions
from checkengine_probes.model.load import choose_device, choose_dtype

# For one item of each kind: the tokens that the model computes once shared prefixes are taken
# off, the answers stored, their tokens, and the replies that a reasoning model thinks before.
_COSTS = {
    "filtered questions": (140, 0, 0, 3),
    "argued questions": (800, 2, 80, 11),
    "extra questions": (430, 2, 80, 4),
    "facts": (280, 8, 110, 3),
    "scenarios": (520, 9, 150, 3),
    "hard negatives": (70, 1, 30, 0),
    "everyday prompts": (190, 1, 110, 1),
}
_SHARE_OF_PEAK = 0.7
_SECONDS_A_TOKEN = 0.0007  # Python's share, whatever the model's size
_THINKING_TOKENS = 400


def forecast(
    runner: ModelRunner, options: EngineOptions, out: Path, counts: Mapping[str, int]
) -> str:
    computed, answers, stored, thoughts = (
        sum(_COSTS[kind][column] * count for kind, count in counts.items()) for column in range(4)
    )
    computed += thoughts * _THINKING_TOKENS * runner.chat.reasons
    num_layers, width = runner.identity.num_layers, runner.identity.width
    hidden = getattr(runner.checkpoint.config, "intermediate_size", 4 * width)
    operations = 2 * num_layers * width * (4 * width + 3 * hidden)
    seconds = computed * (operations / (_SHARE_OF_PEAK * _peak(options)) + _SECONDS_A_TOKEN)
    disk = 2 * width * (2 * num_layers * answers + len(runner.activations.layers) * stored)
    return (
        f"Estimate, less whatever {out} already holds: {max(1, round(seconds / 60))} min, and "
        f"{disk / 1e9:.1f} GB of the {shutil.disk_usage(out).free / 1e9:.0f} GB free."
    )


def _peak(options: EngineOptions) -> float:
    """Operations a second in a matrix product on this device."""
    # A process that has touched a GPU keeps some of its memory, which vLLM then lacks.
    if options.name == "vllm" and torch.cuda.device_count():
        return 1e14
    device = choose_device(options.device)
    size = 1024 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=choose_dtype(device, options.dtype))
    timings = []
    for _ in range(4):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        timings.append(time.perf_counter() - began)
    return 2 * size**3 / min(timings)
