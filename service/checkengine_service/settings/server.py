"""The operator's choices for the HTTP service. The command line fills them in."""

import ipaddress
import re
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

OnFlag = Literal["annotate", "block"]
Key = Annotated[str, Field(pattern=r"^[!-~]+$")]  # what a header can carry
_NAMED_KEY = re.compile(r"[\w.@-]{1,64}=[!-<>-~][!-~]*", re.ASCII)


class ServerSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8000, ge=0, le=65535)
    served_model_name: str | None = Field(default=None, min_length=1)
    on_flag: OnFlag = "annotate"
    blocked_notice: str = ""
    api_key: tuple[Key, ...] = Field(default=(), repr=False)
    # Apart from `api_key`, where "=" may be part of a key.
    named_key: tuple[str, ...] = Field(default=(), repr=False)
    operator_key: tuple[Key, ...] = Field(default=(), repr=False)
    allow_no_key: bool = False
    allowed_hosts: tuple[str, ...] = ()
    max_body_bytes: int = Field(default=2**20, gt=0)
    max_messages: int = Field(default=1024, gt=0)
    max_n: int = Field(default=8, gt=0)
    max_queue: int = Field(default=256, gt=0)
    drain_seconds: int = Field(default=30, ge=0)

    @field_validator("named_key")
    @classmethod
    def _check_names(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        if not all(map(_NAMED_KEY.fullmatch, entries)):
            raise ValueError("must be NAME=KEY, with a name of up to 64 letters, digits or ._@-")
        if len({entry.partition("=")[2] for entry in entries}) < len(set(entries)):
            raise ValueError("gives one key two names")
        return entries

    @model_validator(mode="after")
    def _refuse_open_access(self) -> Self:
        if not (self.on_loopback or self.needs_key or self.allow_no_key):
            raise ValueError(
                f"Anyone who can reach {self.host} could use the model and read its events. "
                "Set CHECKENGINE_API_KEY, or pass --allow-no-key."
            )
        return self

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def key_names(self) -> dict[str, str]:
        """The name of each key that has one."""
        return {key: name for name, key in (entry.split("=", 1) for entry in self.named_key)}

    @property
    def all_keys(self) -> tuple[str, ...]:
        return (*self.api_key, *self.key_names, *self.operator_key)

    @property
    def needs_key(self) -> bool:
        """Whether generating takes a key. Any key turns that on, unless it is waived."""
        return bool(self.api_key or self.named_key or (self.operator_key and not self.allow_no_key))
