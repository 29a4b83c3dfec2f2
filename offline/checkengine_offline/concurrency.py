"""Runs a stage's rows side by side, with a progress bar."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

ROWS_IN_FLIGHT = 64
_counter: ContextVar[Callable[[int], None] | None] = ContextVar("counter", default=None)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def count_tokens(number: int) -> None:
    """Show them on the stage's bar. Its rows run side by side, and so end long after they begin."""
    if counter := _counter.get():
        counter(number)


async def for_each[T, R](
    stage: str,
    items: Sequence[T],
    work: Callable[[T], Awaitable[R]],
    in_flight: int = ROWS_IN_FLIGHT,
) -> list[R]:
    """Results in the order of `items`. The first error cancels the rest."""
    results: dict[int, R] = {}
    remaining = iter(enumerate(items))
    interval = 0.2 if sys.stderr.isatty() else 30
    bar = tqdm(
        desc=stage,
        total=len(items),
        mininterval=interval,
        miniters=0,
        disable=not items,
        unit="row",
    )

    num_tokens = 0

    def count(number: int) -> None:
        nonlocal num_tokens
        num_tokens += number
        bar.set_postfix_str(f"{num_tokens:,} tokens", refresh=False)
        bar.update(0)

    async def worker() -> None:
        _counter.set(count)
        for index, item in remaining:
            results[index] = await work(item)
            bar.update()

    with bar:
        await together(*(worker() for _ in range(in_flight)))
    return [results[index] for index in range(len(items))]


async def together[R](*jobs: Coroutine[Any, Any, R]) -> list[R]:
    """The jobs' results in order. The first error cancels the rest, and is raised by itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__
    return [task.result() for task in tasks]
