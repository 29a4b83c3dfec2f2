"""The operator's choices. Each field is also the variable CHECKENGINE_<NAME>."""

from pathlib import Path
from typing import Literal

import limits
from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from checkengine_service.redis_client import redis_client

StoreText = Literal[
    "none", "flagged", "flagged,near", "sample", "flagged,sample", "flagged,near,sample", "all"
]


class OperationsSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CHECKENGINE_",
        env_ignore_empty=True,
        hide_input_in_errors=True,  # the Redis URL may hold a password
        validate_default=True,
        frozen=True,
    )

    event_log: Path = Path("~/.local/state/checkengine/events.db")
    retention_days: float = Field(30, gt=0, le=36_500)
    retention_events: int = Field(1_000_000, gt=0)
    store_text: StoreText = "none"
    sample_rate: float = Field(0.05, gt=0, le=1)
    redis_url: SecretStr | None = None
    redis_max_events: int = Field(100_000, gt=0)
    rate_limit: str | None = None  # for each key, such as "600/minute" or "10/second;5000/day"
    light_seconds: float = Field(300, gt=0, allow_inf_nan=False)

    @field_validator("event_log")
    @classmethod
    def _expand(cls, path: Path) -> Path:
        return path.expanduser()

    @field_validator("redis_url")
    @classmethod
    def _check_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url:
            redis_client(url.get_secret_value())
        return url

    @field_validator("rate_limit")
    @classmethod
    def _check_limit(cls, text: str | None) -> str | None:
        if text and any(limit.amount < 1 for limit in limits.parse_many(text)):
            raise ValueError("a limit of 0 would refuse every request; leave it unset for none")
        return text
