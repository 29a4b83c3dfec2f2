"""The client that the relay and the rate limit share."""

from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import RedisError


def redis_client(url: str) -> Redis:
    """It connects at its first command. A URL that could never work raises `ValueError` now."""
    pool = BlockingConnectionPool.from_url(url, socket_timeout=10, socket_connect_timeout=2)
    # A URL's options beat those above, and one shared with another program may ask for text.
    pool.connection_kwargs["decode_responses"] = False
    try:
        pool.make_connection()  # type: ignore[no-untyped-call]  # only this checks the options
    except (TypeError, RedisError) as error:
        raise ValueError(f"has an option that the Redis client refuses: {error}") from None
    return Redis.from_pool(pool)
