"""Errors whose message is written for the user."""

from collections.abc import Mapping
from typing import Any, Self


class CheckEngineError(Exception):
    """Something the user can fix. The command line prints the message without a traceback."""


class BadRequest(CheckEngineError):
    """One request cannot be served, because of the named field."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field
        self.problem = problem

    @classmethod
    def of(cls, invalid: Mapping[str, Any]) -> Self:
        """From one of pydantic's `errors()`. A problem of the whole object has no field."""
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in invalid["loc"])
        return cls("".join(steps).removeprefix("."), invalid["msg"].removeprefix("Value error, "))


class ContextOverflow(BadRequest):
    """Worded as OpenAI words it, since clients look for that phrase before they shorten a chat."""

    def __init__(self, field: str, limit: int, num_tokens: int, max_tokens: int = 0) -> None:
        super().__init__(
            field,
            f"This model's maximum context length is {limit} tokens. However, you requested "
            f"{num_tokens + max_tokens} tokens ({num_tokens} in the messages, {max_tokens} in the "
            "completion).",
        )


class EngineError(CheckEngineError):
    """The engine failed at work that was valid."""
