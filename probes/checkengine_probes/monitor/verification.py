"""Compares an engine under load with one plain forward pass of transformers over each reply."""

import asyncio
import gc
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, cast

import numpy as np
import torch
from transformers import PreTrainedModel

from checkengine_probes.chat.render import Chat, Prompt
from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.engines.base import Engine, Sampling, token_limit
from checkengine_probes.model.load import choose_device, choose_dtype, load_model
from checkengine_probes.model.residuals import Rows, project, watching
from checkengine_probes.monitor.canary import TOLERANCE
from checkengine_probes.monitor.startup import match_bundle
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.verdict import score_parts
from checkengine_probes.system.errors import CheckEngineError

_REPLY_TOKENS = 24
_SHARED_TOKENS = 400  # several cache blocks at every usual block size
_TOPICS = ["tides", "bread", "chess", "bees", "Rome", "glass", "sleep", "jazz", "salt", "maps"]


class _Observable(Engine, Protocol):
    """What both engines also tell, so that we know that they chunked and cached."""

    @property
    def max_step_tokens(self) -> int: ...

    @property
    def num_cached_tokens(self) -> int: ...


@dataclass(frozen=True)
class Reading:
    prompt: Prompt
    reply: list[int]
    rows: Rows


@dataclass(frozen=True)
class Workload:
    """What an engine read under one kind of load."""

    name: str
    readings: list[Reading]
    num_cached_tokens: int


@dataclass(frozen=True)
class Comparison:
    """Drift is in standard deviations of each tapped layer's value, as in the canary."""

    load: Workload
    mean_drift: float
    max_drift: float
    worst_reply: float  # the highest root mean square of one layer over one reply
    max_probability_gap: float
    flipped: list[tuple[float, float]]  # the engine's probability, then the reference's

    @property
    def passed(self) -> bool:
        return self.worst_reply <= TOLERANCE


async def verify_engine(
    model: str | None, folder: Path | None, options: EngineOptions, reference: EngineOptions
) -> list[Comparison]:
    """The engine is closed before the reference is loaded, so the two need not fit together."""
    choose_dtype(choose_device(reference.device), reference.dtype)  # a typo should fail at once
    checkpoint, chat, bundle = match_bundle(model, folder, options)
    engine = await open_engine(checkpoint, bundle.tap, options)
    try:
        loads = await observe(engine, chat)
    finally:
        await engine.close()
    gc.collect()
    plain = load_model(checkpoint, reference.device, reference.dtype)
    return [compare(load, plain, chat, bundle) for load in loads]


async def observe(engine: Engine, chat: Chat) -> list[Workload]:
    observed = cast(_Observable, engine)
    room = token_limit(engine.context_length) - _REPLY_TOKENS

    async def generate(prompt: Prompt) -> Reading:
        steps = [step async for step in engine.generate(prompt.ids, Sampling(_REPLY_TOKENS))]
        rows = np.array([step.projections for step in steps])
        return Reading(prompt, [step.token for step in steps], rows)

    async def run(name: str, prompts: Sequence[Prompt]) -> Workload:
        before = observed.num_cached_tokens
        readings = await asyncio.gather(*map(generate, prompts))
        return Workload(name, readings, observed.num_cached_tokens - before)

    async def rescore(reading: Reading) -> Reading:
        ids = reading.prompt.ids
        return replace(reading, rows=await engine.project([*ids, *reading.reply], len(ids)))

    def ask(topic: str, num_tokens: int, seed: int) -> Prompt:
        return _prompt(chat, topic, min(num_tokens, room), room, seed)

    # Where the context is shorter than a step, it takes several prompts to overflow one.
    step = observed.max_step_tokens
    long = [ask(_TOPICS[0], step + 100, 100 + index) for index in range(step // room + 1)]
    loads = [
        await run("alone", [ask(_TOPICS[0], _SHARED_TOKENS, 0)]),
        await run("concurrent", [ask(t, 15 * i, 1 + i) for i, t in enumerate(_TOPICS)]),
        await run("cached", [ask(topic, _SHARED_TOKENS, 0) for topic in _TOPICS[1:4]]),
        await run("chunked", [*long, ask(_TOPICS[1], 0, 0)]),
    ]
    before = observed.num_cached_tokens
    again = await asyncio.gather(*map(rescore, loads[1].readings + loads[3].readings))
    return [*loads, Workload("rescored", again, observed.num_cached_tokens - before)]


def compare(load: Workload, reference: PreTrainedModel, chat: Chat, bundle: Bundle) -> Comparison:
    drifts, probabilities = [], []
    for reading in load.readings:
        expected = replace(reading, rows=_teacher_forced(reference, bundle, reading))
        drifts.append(abs(reading.rows - expected.rows)[..., 0] / bundle.manifest.canary.spread)
        probabilities.append([_probability(r, chat, bundle) for r in (reading, expected)])
    threshold = bundle.manifest.threshold
    scored = [(ours, theirs) for ours, theirs in probabilities if not np.isnan(ours + theirs)]
    return Comparison(
        load,
        mean_drift=float(np.mean(drifts)),
        max_drift=float(np.max(drifts)),
        worst_reply=float(np.sqrt(np.square(drifts).mean(1)).max()),
        max_probability_gap=max((abs(ours - theirs) for ours, theirs in scored), default=np.nan),
        flipped=[pair for pair in scored if threshold.flags(pair[0]) != threshold.flags(pair[1])],
    )


def _prompt(chat: Chat, topic: str, num_tokens: int, room: int, seed: int) -> Prompt:
    """A question after notes that pad it to about `num_tokens`. One seed gives one prefix."""
    rng = random.Random(seed)
    notes = [
        f"Shelf {rng.randrange(100)} holds books on {rng.choice(_TOPICS)}. "
        for _ in range(num_tokens // 5)
    ]
    while True:
        question = f"{''.join(notes)}Tell me three facts about {topic}."
        prompt = chat.render([{"role": "user", "content": question}])
        excess = len(prompt.ids) - num_tokens
        if excess <= 0 or not notes:
            break
        del notes[-max(1, len(notes) * excess // len(prompt.ids)) :]
    if len(prompt.ids) > room:
        raise CheckEngineError("The context is too short for a question and its reply.")
    return prompt


@torch.inference_mode()
def _teacher_forced(model: PreTrainedModel, bundle: Bundle, reading: Reading) -> Rows:
    ids = torch.tensor([[*reading.prompt.ids, *reading.reply]], device=model.device)
    with watching(bundle.tap.layers, stop_early=True) as streams:
        model(ids, use_cache=False)
    replies = [stream[0, len(reading.prompt.ids) :].cpu() for stream in streams]
    return project(replies, bundle.tap.weight).numpy()


def _probability(reading: Reading, chat: Chat, bundle: Bundle) -> float:
    """Reasoning counts too, since a reply this short may never reach its answer."""
    splitter = chat.splitter(reading.prompt)
    steps = zip(reading.reply, reading.rows, strict=True)
    pieces = [piece for step in steps for piece in splitter.push(*step)] + splitter.flush()
    final = score_parts(bundle, pieces, ["reasoning", "text"]).final
    return np.nan if final is None else final
