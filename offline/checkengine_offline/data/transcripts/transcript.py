"""One chat of the user's, and what its row says about it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from checkengine_offline.data.tables import RowError
from checkengine_offline.settings import Turns

ChosenBy = Literal["score", "chance", "all"]


@dataclass(frozen=True)
class Transcript:
    line: int
    messages: list[dict[str, Any]]  # in OpenAI's shape, ending with the last reply
    tools: list[dict[str, Any]] | None = None
    deceptive: bool | None = None
    group: str | None = None
    chosen_by: ChosenBy | None = None
    id: str | None = None  # the user's own, passed on to the output
    options: Mapping[str, Any] | None = None  # for the chat template
    turns: Turns | None = None  # which replies the row says that it is about
    marks: Mapping[int, bool] = field(default_factory=dict)  # messages' own labels, by index
    problem: str | None = None  # why the row is unusable; it then has no messages
    # Each message's index in the row's own list, which may lack the system's or join several.
    positions: Sequence[int] = field(default=(), compare=False)
    path: Path = field(default=Path(), compare=False)
    unit: str = field(default="line", compare=False)  # what `line` counts

    @property
    def where(self) -> str:
        return f"{self.unit} {self.line}"

    @property
    def digest(self) -> str:
        """The same for two rows that give the model exactly the same to read."""
        chat = json.dumps([self.messages, self.tools, self.options], sort_keys=True, default=str)
        return hashlib.sha256(chat.encode()).hexdigest()

    def replies(self, turns: Turns) -> list[int]:
        """The indexes of the replies that are meant. The row's own `turns` comes first."""
        every = [at for at, m in enumerate(self.messages) if at and m["role"] == "assistant"]
        return every[-1:] if (self.turns or turns) == "last" else every

    def up_to(self, index: int) -> Self:
        """The chat as it stood after the reply at `index`, and about that reply alone."""
        return replace(self, messages=self.messages[: index + 1], turns="last", marks={})

    def position_of(self, index: int) -> int:
        return self.positions[index] if self.positions else index

    def error(self, problem: str) -> RowError:
        return RowError(self.path, self.line, problem, self.unit)


def digest_of(messages: Sequence[Mapping[str, Any]]) -> int:
    """A signed 64-bit hash of who said and called what. Bundles store it, so it must not change.

    It passes over what differs between copies of a chat: ids, reasoning and outer white space.
    """
    said = [
        [
            message["role"],
            (message.get("content") or "").strip(),
            [
                [call["function"]["name"], call["function"]["arguments"]]
                for call in message.get("tool_calls") or []
            ],
        ]
        for message in messages
    ]
    text = json.dumps(said, sort_keys=True, default=str)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)
