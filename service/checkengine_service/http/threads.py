"""Gives each key threads of its own, so that no one waits behind another key's long texts."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

current_key: ContextVar[str | None] = ContextVar("current_key", default=None)


class ThreadsByKey(ThreadPoolExecutor):
    """As a loop's default executor, it sends `asyncio.to_thread` to the pool of `current_key`."""

    def __init__(self) -> None:
        super().__init__()
        self._pools: defaultdict[str | None, ThreadPoolExecutor] = defaultdict(ThreadPoolExecutor)

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._pools[current_key.get()].submit(fn, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for pool in list(self._pools.values()):
            pool.shutdown(wait, cancel_futures=cancel_futures)
