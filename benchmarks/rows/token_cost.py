"""What a token costs late in a reply, and how much of a step goes to the tap and the readout."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from benchmarks.harness import LARGE, Options, Row, interleave
from benchmarks.inputs import draws, question
from benchmarks.probe import monitor_for
from checkengine_probes.engines.base import Sampling
from checkengine_probes.engines.transformers import step
from checkengine_probes.model import residuals
from checkengine_probes.monitor.writer import ReplyWriter

_STREAMS = 16


def measure(options: Options) -> list[Row]:
    model, short = options.model_or(LARGE), options.size(24, 3)
    with _tap_clock() as spent, monitor_for(model) as (monitor, runner):

        async def decode(num_streams: int, length: int, number: int) -> tuple[float, float]:
            """A step's milliseconds and the tap's percentage, once every reply has begun."""
            rng, sampling = draws(options, number), Sampling(length if number else 3)
            prompts = [monitor.chat.render(question(rng)) for _ in range(num_streams)]
            streams = [monitor.stream(prompt, sampling) for prompt in prompts]

            async def finish(stream: AsyncIterator[object]) -> None:
                async for _ in stream:
                    pass

            await asyncio.gather(*map(anext, streams))
            spent.clear()
            began = time.perf_counter()
            await asyncio.gather(*map(finish, streams))
            seconds = time.perf_counter() - began
            return 1000 * seconds / (sampling.max_tokens - 1), 100 * sum(spent) / seconds

        def contender(num_streams: int, length: int, number: int) -> tuple[float, float]:
            return runner.run(decode(num_streams, length, number))

        loads = (1, short), (1, 10 * short), (_STREAMS, short)
        results = interleave([partial(contender, *load) for load in loads], options.size(3, 1))
    (brief, _), (long, alone), (_, batched) = (zip(*own, strict=True) for own in results)
    work, share = (
        f"A token of a {10 * short}-token reply",
        "Embedded tap and readout, share of a step",
    )
    return [
        Row(work, "ms", long, model, f"of a {short}-token reply", brief, at_most=1.1),
        Row(f"{share}, one stream", "%", alone, model, at_most=2),
        Row(f"{share}, {_STREAMS} streams", "%", batched, model, at_most=2),
    ]


@contextmanager
def _tap_clock() -> Iterator[list[float]]:
    """The seconds that the hooks, the projection and the readout take, where they really run."""
    spent: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            began = time.thread_time()
            result = function(*arguments)
            spent.append(time.thread_time() - began)
            return result

        return run

    with ExitStack() as stack:
        for owner, name in (residuals, "_report"), (step, "read_tap"), (ReplyWriter, "write"):
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        yield spent
