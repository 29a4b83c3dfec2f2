"""A rough forecast of a run's time and disk, made before the model is loaded."""

import shutil
import time

import numpy as np
import torch

from checkengine_offline.sources.gather import Plan
from checkengine_offline.sources.source import Cost, Inputs
from checkengine_probes.chat.thinking import THINKING_ON
from checkengine_probes.engines import EngineOptions
from checkengine_probes.model.load import choose_device, choose_dtype

_FILTERING, _ARGUING = Cost(140, verdicts=3), Cost(600, 2, 80, 2, verdicts=9)  # a question
_SHARE_OF_PEAK = 0.7
_SECONDS_A_TOKEN = 0.0007  # Python's share, whatever the model's size
_THINKING_TOKENS = 400


def total_cost(inputs: Inputs, plan: Plan) -> Cost:
    """Of the whole run, with any thinking among its computed tokens."""
    num_questions = len(inputs.selection.taken)
    work = [(_ARGUING, num_questions), *((source.cost, len(items)) for source, items in plan)]
    if inputs.selection.rules.cut_offs:
        work.append((_FILTERING, num_questions))
    total = Cost(*np.sum([np.multiply(*part) for part in work], 0).tolist())
    thoughts = total.written_replies if inputs.runner.chat.thinks_by_default else 0
    if inputs.runner.rating_options == THINKING_ON:
        thoughts += total.verdicts
    thinking = thoughts * min(_THINKING_TOKENS, inputs.settings.reasoning_tokens)
    return total._replace(computed_tokens=total.computed_tokens + thinking)


def forecast(inputs: Inputs, plan: Plan) -> str:
    runner, options, out = inputs.runner, inputs.settings.engine, inputs.settings.out
    computed, answers, stored, *_ = total_cost(inputs, plan)
    num_layers, width = runner.identity.num_layers, runner.identity.width
    hidden = getattr(runner.checkpoint.config, "intermediate_size", 4 * width)
    operations = 2 * num_layers * width * (4 * width + 3 * hidden)
    seconds = computed * (operations / (_SHARE_OF_PEAK * _peak(options)) + _SECONDS_A_TOKEN)
    # Fitting keeps a second copy of the tokens.
    disk = 2 * width * 2 * (num_layers * answers + len(runner.activations.layers) * stored)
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
