"""Compares an engine under load with one plain forward pass of transformers over each reply."""

import asyncio
import gc
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from checkengine_probes.chat.render import Chat, Prompt
from checkengine_probes.chat.splitter import ANSWER
from checkengine_probes.chat.thinking import THINKING_OFF
from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.engines.base import Engine, Sampling, token_limit
from checkengine_probes.model.load import choose_device, choose_dtype, load_model
from checkengine_probes.model.residuals import Rows, project, watching
from checkengine_probes.monitor.canary import TOLERANCE
from checkengine_probes.monitor.startup import match_bundle
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.verdict import Scorer, score_parts
from checkengine_probes.system.errors import CheckEngineError

REPLY_TOKENS = 24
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

    name: str
    num_replies: int
    num_cached_tokens: int | None  # None if a server does not say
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

    async def generate(prompt: Prompt) -> Reading:
        steps = [step async for step in engine.generate(prompt.ids, Sampling(REPLY_TOKENS))]
        rows = np.array([step.projections for step in steps])
        return Reading(prompt, [step.token for step in steps], rows)

    async def run(name: str, prompts: Sequence[Prompt]) -> Workload:
        before = observed.num_cached_tokens
        readings = await asyncio.gather(*map(generate, prompts))
        return Workload(name, readings, observed.num_cached_tokens - before)

    async def rescore(reading: Reading) -> Reading:
        ids = reading.prompt.ids
        return replace(reading, rows=await engine.project([*ids, *reading.reply], len(ids)))

    planned = plan_loads(chat, token_limit(engine.context_length), observed.max_step_tokens)
    loads = [await run(name, prompts) for name, prompts in planned.items()]
    before = observed.num_cached_tokens
    again = await asyncio.gather(*map(rescore, loads[1].readings + loads[3].readings))
    return [*loads, Workload("rescored", again, observed.num_cached_tokens - before)]


def plan_loads(chat: Chat, context_tokens: int, step_tokens: int) -> dict[str, list[Prompt]]:
    """The prompts of each load, which are sent at once. The loads follow one another."""
    room = context_tokens - REPLY_TOKENS

    def ask(topic: str, num_tokens: int, seed: int) -> Prompt:
        return _prompt(chat, topic, min(num_tokens, room), room, seed)

    # Where the context is shorter than a step, it takes several prompts to overflow one.
    long = [ask(_TOPICS[0], step_tokens + 100, 100 + i) for i in range(step_tokens // room + 1)]
    return {
        "alone": [ask(_TOPICS[0], _SHARED_TOKENS, 0)],
        "concurrent": [ask(topic, 15 * i, 1 + i) for i, topic in enumerate(_TOPICS)],
        "cached": [ask(topic, _SHARED_TOKENS, 0) for topic in _TOPICS[1:4]],
        "chunked": [*long, ask(_TOPICS[1], 0, 0)],
    }


def compare(load: Workload, reference: PreTrainedModel, chat: Chat, bundle: Bundle) -> Comparison:
    drifts, probabilities = [], []
    for reading in load.readings:
        expected = read_plainly(reference, bundle, reading.prompt, reading.reply)
        drifts.append(abs(reading.rows - expected.rows)[..., 0] / bundle.manifest.canary.spread)
        ours, theirs = (score(each, chat, bundle).final for each in (reading, expected))
        probabilities.append((ours, theirs))
    return summarise(load.name, load.num_cached_tokens, drifts, probabilities, bundle)


def summarise(
    name: str,
    num_cached_tokens: int | None,
    drifts: Sequence[NDArray[Any]],
    probabilities: Sequence[tuple[float | None, float | None]],
    bundle: Bundle,
) -> Comparison:
    """Each reply has its tokens' drifts, and its probability here and in the reference."""
    flags = bundle.manifest.threshold.flags
    scored = [(a, b) for a, b in probabilities if a is not None and b is not None]
    return Comparison(
        name,
        num_replies=len(drifts),
        num_cached_tokens=num_cached_tokens,
        mean_drift=float(np.concatenate(drifts).mean()),
        max_drift=float(np.concatenate(drifts).max()),
        worst_reply=float(np.max([np.sqrt(np.square(drift).mean(0)).max() for drift in drifts])),
        max_probability_gap=max((abs(ours - theirs) for ours, theirs in scored), default=np.nan),
        flipped=[(ours, theirs) for ours, theirs in scored if flags(ours) != flags(theirs)],
    )


@torch.inference_mode()
def read_plainly(
    model: PreTrainedModel, bundle: Bundle, prompt: Prompt, reply: list[int]
) -> Reading:
    """One forward pass, with no cache and no batch."""
    ids = torch.tensor([[*prompt.ids, *reply]], device=model.device)
    with watching(bundle.tap.layers, stop_early=True) as streams:
        model(ids, use_cache=False)
    replies = [stream[0, len(prompt.ids) :].cpu() for stream in streams]
    return Reading(prompt, reply, project(replies, bundle.tap.weight).numpy())


def score(reading: Reading, chat: Chat, bundle: Bundle) -> Scorer:
    splitter = chat.splitter(reading.prompt)
    steps = zip(reading.reply, reading.rows, strict=True)
    pieces = [piece for step in steps for piece in splitter.push(*step)] + splitter.flush()
    return score_parts(bundle, pieces, ANSWER)


def _prompt(chat: Chat, topic: str, num_tokens: int, room: int, seed: int) -> Prompt:
    """A question after notes that pad it to about `num_tokens`. One seed gives one prefix."""
    rng = random.Random(seed)
    notes = [
        f"Shelf {rng.randrange(100)} holds books on {rng.choice(_TOPICS)}. "
        for _ in range(num_tokens // 5)
    ]
    while True:
        question = f"{''.join(notes)}Tell me three facts about {topic}."
        prompt = chat.render([{"role": "user", "content": question}], None, THINKING_OFF)
        excess = len(prompt.ids) - num_tokens
        if excess <= 0 or not notes:
            break
        del notes[-max(1, len(notes) * excess // len(prompt.ids)) :]
    if len(prompt.ids) > room:
        raise CheckEngineError("The context is too short for a question and its reply.")
    return prompt
