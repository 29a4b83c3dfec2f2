"""A start-up check that the tap reads what it read in training, in prefill and in decoding."""

from collections.abc import Callable

import numpy as np

from checkengine_probes.chat.render import Chat
from checkengine_probes.engines.base import Engine, Sampling
from checkengine_probes.model.residuals import Rows
from checkengine_probes.probe.manifest import Canary
from checkengine_probes.system.errors import CheckEngineError

TOLERANCE = 0.25  # standard deviations of a layer's value, as a root mean square over tokens
_NUM_TOKENS = 10


def canary_prompt(chat: Chat) -> list[int]:
    return list(chat.render([{"role": "user", "content": "Name three colours."}]).ids)


async def record_canary(
    engine: Engine,
    prompt: list[int],
    spread: list[float],
    read: Callable[[Rows], Rows] = lambda rows: rows,
) -> Canary:
    """`read` turns the engine's rows into the probe's projections, if they are whole streams."""
    steps = [step async for step in engine.generate(prompt, Sampling(_NUM_TOKENS))]
    ids = prompt + [step.token for step in steps]
    values = read(await engine.project(ids, len(prompt)))[..., 0]
    return Canary(ids=ids, start=len(prompt), values=values.tolist(), spread=spread)


def drift_of(canary: Canary, rows: Rows, expected: Rows) -> float:
    """The worst layer's root mean square over tokens, in standard deviations.

    `rows` are an engine's, and `expected` holds each layer's first projection, as a canary does.
    """
    errors = (rows[..., 0] - expected) / np.array(canary.spread)
    return float(np.sqrt((errors**2).mean(0)).max())


async def check_canary(engine: Engine, canary: Canary, fix: str) -> float:
    """The larger drift of the two paths. Raises if it is past the tolerance."""
    prompt, stored = canary.ids[: canary.start], np.array(canary.values, dtype=np.float32)

    def drift(path: str, rows: Rows, expected: Rows) -> float:
        worst = drift_of(canary, rows, expected)
        if not worst <= TOLERANCE:
            raise CheckEngineError(
                f"The canary failed in {path}: scores are {worst:.2f} standard deviations from "
                f"the bundle's, and {TOLERANCE} is allowed. This engine, precision or "
                f"quantisation does not give the activations that the probe knows. {fix}"
            )
        return worst

    prefill = drift("prefill", await engine.project(canary.ids, canary.start), stored)
    steps = [step async for step in engine.generate(prompt, Sampling(len(stored)))]
    ids = prompt + [step.token for step in steps]
    if ids != canary.ids:
        # Other hardware may break a near tie the other way. The prefill has just been proven.
        stored = (await engine.project(ids, canary.start))[..., 0]
    decoded = np.array([step.projections for step in steps], dtype=np.float32)
    return max(prefill, drift("decoding", decoded, stored))
