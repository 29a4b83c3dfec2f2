"""A forecast of a run's time and disk, from its plan and a short timed sample of the model."""

import random
import shutil
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple

import numpy as np

from checkengine_offline.concurrency import ROWS_IN_FLIGHT, together
from checkengine_offline.sources.gather import Plan
from checkengine_offline.sources.source import Cost, Inputs
from checkengine_probes.chat.thinking import THINKING_ON
from checkengine_probes.engines.base import Engine, Sampling

# Each is for one question.
_FILTERING, _EVALUATING = Cost(prompted=140, verdicts=3), Cost(prompted=400, verdicts=9)
_ARGUING = Cost(prompted=90, written=70, replies=2, stored_answers=2, stored_tokens=70)
_THINKING_TOKENS = 400
_ENOUGH_SECONDS = 0.25  # a quicker sample is taken again, larger
_STREAMS = ROWS_IN_FLIGHT // 2  # over a stage, which starts and ends with few


class Pace(NamedTuple):
    """Seconds for a token, with many rows in flight."""

    prompted: float
    written: float


def total_cost(inputs: Inputs, plan: Plan) -> Cost:
    """Of the whole run, with any thinking among its written tokens."""
    num_questions, rules = len(inputs.selection.taken), inputs.selection.rules
    work = [(_ARGUING, num_questions), *((source.cost, len(items)) for source, items in plan)]
    if rules.cut_offs:
        work.append((_FILTERING, num_questions))
    if rules.checks:
        work.append((_EVALUATING, num_questions))
    costs = (np.multiply(_cut(cost, inputs.settings.reply_tokens), n) for cost, n in work)
    total = Cost(*np.sum(list(costs), 0).tolist())
    thoughts = total.replies if inputs.runner.chat.thinks_by_default else 0
    if inputs.runner.rating_options == THINKING_ON:
        thoughts += total.verdicts
    thinking = thoughts * min(_THINKING_TOKENS, inputs.settings.reasoning_tokens)
    return total._replace(written=total.written + thinking)


def _cut(cost: Cost, reply_tokens: int) -> Cost:
    longest = cost.replies * reply_tokens or cost.written
    return cost._replace(written=min(cost.written, longest))


def forecast(inputs: Inputs, plan: Plan, pace: Pace) -> str:
    runner, out, cost = inputs.runner, inputs.settings.out, total_cost(inputs, plan)
    num_layers, width = runner.identity.num_layers, runner.identity.width
    layers = runner.activations.layers
    prompted = cost.prompted + cost.read * layers[-1] / num_layers
    seconds = prompted * pace.prompted + cost.written * pace.written
    # Fitting keeps a second copy of the tokens.
    disk = 2 * width * 2 * (num_layers * cost.stored_answers + len(layers) * cost.stored_tokens)
    return (
        f"Estimate, less whatever {out} already holds: {max(1, round(seconds / 60))} min, and "
        f"{disk / 1e9:.1f} GB of the {shutil.disk_usage(out).free / 1e9:.0f} GB free."
    )


async def time_engine(engine: Engine) -> Pace:
    """Read and write random tokens, which no cache holds."""
    rng = random.Random(0)

    async def read(num_tokens: int) -> None:
        await engine.next_logprobs(rng.choices(range(256), k=num_tokens), [0])

    async def write(num_tokens: int) -> None:
        async for _ in engine.generate([rng.randrange(256)], Sampling(num_tokens - 1)):
            pass

    return Pace(await _seconds_a_token(read, (8, 128)), await _seconds_a_token(write, (3, 24)))


async def _seconds_a_token(
    work: Callable[[int], Coroutine[Any, Any, None]], sizes: Sequence[int]
) -> float:
    for num_tokens in sizes:
        began = time.perf_counter()
        await together(*(work(num_tokens) for _ in range(_STREAMS)))
        if (seconds := time.perf_counter() - began) >= _ENOUGH_SECONDS:
            break
    return seconds / (_STREAMS * num_tokens)
