"""Runs a stage's rows side by side, with a progress bar."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")

ROWS_IN_FLIGHT = 64


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


async def for_each(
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
        miniters=1,
        disable=not items,
        unit="row",
    )

    async def worker() -> None:
        for index, item in remaining:
            results[index] = await work(item)
            bar.update()

    with bar:
        await together(*(worker() for _ in range(in_flight)))
    return [results[index] for index in range(len(items))]


async def together(*jobs: Awaitable[R]) -> list[R]:
    """`asyncio.gather`, except that no job outlives an error in another."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
