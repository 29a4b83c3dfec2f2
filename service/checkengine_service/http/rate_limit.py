"""Limits each key's requests: across replicas through Redis, and in each replica without it."""

import asyncio
import hashlib
import math
import time

from limits import parse_many
from limits.aio.storage import MemoryStorage, RedisStorage
from limits.aio.strategies import MovingWindowRateLimiter
from redis.asyncio import Redis
from redis.exceptions import RedisError

_PATIENCE_SECONDS = 0.5  # the longest that a request waits for Redis
_PAUSE_SECONDS = 5  # after a failure, so that a hung Redis does not slow every request


class RateLimit:
    def __init__(self, limits: str | None, redis: Redis | None) -> None:
        # Equal limits share a counter, so one given twice would count each request twice.
        self._limits = set(parse_many(limits)) if limits else set()
        self._local = MovingWindowRateLimiter(MemoryStorage())
        self._shared = redis and MovingWindowRateLimiter(
            RedisStorage(
                "async+redis://",
                implementation="redispy",
                key_prefix="checkengine:limits",
                connection_pool=redis.connection_pool,  # type: ignore[arg-type]
            )
        )
        self._paused_until = 0.0

    async def retry_after(self, key: str) -> int | None:
        """Count a request: None if it is allowed, else the seconds until one will be.

        Only the key's hash is kept.
        """
        name = hashlib.sha256(key.encode()).hexdigest()
        # The local count is kept all along, so that losing Redis grants no fresh allowance.
        return (
            await self._wait(self._local, name)
            or await self._take_shared(name)
            or await self._take(self._local, name)
        )

    async def _take_shared(self, name: str) -> int | None:
        if self._shared and time.monotonic() >= self._paused_until:
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    return await self._take(self._shared, name)
            except RedisError, OSError:
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
        return None

    async def _take(self, limiter: MovingWindowRateLimiter, name: str) -> int | None:
        # Looking first keeps a request that one limit refuses from using up another.
        if wait := await self._wait(limiter, name):
            return wait
        for limit in self._limits:
            if not await limiter.hit(limit, name):
                return await self._wait(limiter, name) or 1
        return None

    async def _wait(self, limiter: MovingWindowRateLimiter, name: str) -> int | None:
        windows = [await limiter.get_window_stats(limit, name) for limit in self._limits]
        resets = [window.reset_time for window in windows if window.remaining < 1]
        return max(1, math.ceil(max(resets) - time.time())) if resets else None
