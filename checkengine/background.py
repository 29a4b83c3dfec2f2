"""Runs coroutines for synchronous callers, whose own thread may be running a loop (Jupyter).

anyio's blocking portal cannot stand in: it refuses calls from its own thread, on which the garbage
collector may free a model.
"""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator
from concurrent.futures import Future
from contextlib import aclosing
from typing import Any


class BackgroundLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="checkengine", daemon=True)
        self._thread.start()

    def submit[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for the result. Ctrl-C cancels the work."""
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def iterate[T](self, source: AsyncGenerator[T]) -> Generator[T]:
        """The items as they come. Closing or dropping the generator closes `source`."""
        items: queue.SimpleQueue[T | None] = queue.SimpleQueue()

        async def pump() -> None:
            async with aclosing(source):
                async for item in source:
                    items.put(item)

        future = self.submit(pump())
        future.add_done_callback(lambda _: items.put(None))
        try:
            while (item := items.get()) is not None:
                yield item
            future.result()
        finally:
            future.cancel()

    def stop_after(self, work: Coroutine[Any, Any, None]) -> None:
        """It does not wait, since the garbage collector may call it on any thread."""
        loop = self._loop
        self.submit(work).add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))

    def join(self) -> None:
        self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # it cancels what is left
            self._loop.run_forever()
