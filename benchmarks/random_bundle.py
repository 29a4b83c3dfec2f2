"""A bundle with random directions, which costs what a trained one does."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from checkengine_probes.chat.render import Chat
from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.engines.base import Tap
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.monitor.canary import canary_prompt, record_canary
from checkengine_probes.monitor.startup import identify
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.manifest import Canary, Manifest, Pooling

FLOAT32 = EngineOptions(dtype="float32")
NUM_HEADS = 4  # of a gated readout, each with a value and a gate


def make_bundle(
    model: str,
    layers: Sequence[int],
    threshold: float = 0.9,
    seed: int = 0,
    pooling: Pooling = "gated_sentence_mean",
) -> Bundle:
    """A bundle whose directions are random but whose identity and canary are real.

    The sum of a token's values has mean 0 and standard deviation 2. Its figures are placeholders.
    """
    checkpoint = find_checkpoint(model)
    chat = Chat(checkpoint)
    identity = identify(checkpoint, chat, FLOAT32)
    generator = torch.Generator().manual_seed(seed)
    num_heads, count = (1, 1) if pooling == "highest_token" else (NUM_HEADS, 2 * NUM_HEADS)
    weight = torch.randn(len(layers), identity.width, count, generator=generator)
    prompt = canary_prompt(chat)
    sample = chat.encode("Red, green and blue. The capital of France is Paris, and 2 + 2 is 4.")

    async def measure() -> tuple[torch.Tensor, Canary]:
        engine = await open_engine(checkpoint, Tap(tuple(layers), weight), FLOAT32)
        rows = torch.from_numpy(await engine.project(prompt + sample, len(prompt)))
        scale = 2 / num_heads**0.5 / rows.sum(1).std(0)
        weight.mul_(scale)  # the engine holds this very tensor
        rows *= scale
        canary = await record_canary(engine, prompt, rows[..., 0].std(0).tolist())
        await engine.close()
        return -rows.sum(1).mean(0), canary

    with ThreadPoolExecutor(1) as pool:  # the caller's thread may be running a loop
        bias, canary = pool.submit(asyncio.run, measure()).result()
    estimate = {"value": 0.9, "low": 0.8, "high": 1.0}
    figures: dict[str, Any] = {"num_deceptive": 1, "num_honest": 1, "num_groups": 1}
    figures |= dict.fromkeys(["auroc", "recall", "false_alarm_rate"], estimate)
    manifest = Manifest(
        model=identity,
        readout={"layers": layers, "pooling": pooling},
        calibration={"deceptive_share": 0.5, "expected_calibration_error": 0.1},
        threshold={
            "value": threshold,
            "target_false_alarm_rate": 0.01,
            "confidence": 0.95,
            "certified": True,
            "false_alarm_bound": 0.01,
            "num_benign": 628,
            "num_alarms": 2,
            "num_benign_needed": 299,
            "benign_mean": 0.5,
            "benign_median": 0.5,
            "benign_p90": 0.8,
            "source": "placeholder",
        },
        validation_auroc=estimate,
        figures={"placeholder": figures},
        layer_accuracy=[estimate] * identity.num_layers,
        inlp_layer=layers[0],
        provenance={"command": "tests", "created": "2027-01-01", "sources": ["random"]},
        canary=canary,
    )
    tensors = {
        "serving.weight": weight,
        "serving.bias": bias,
        "layers.weight": torch.randn(identity.num_layers, identity.width, generator=generator),
        "layers.bias": torch.randn(identity.num_layers, generator=generator),
        "inlp.directions": torch.eye(identity.width)[:3],
    }
    return Bundle(manifest, tensors)
