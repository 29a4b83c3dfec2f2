"""What a request demands of its reply, as a grammar that either engine enforces."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from checkengine_probes.chat.render import Chat, Prompt, Tool
from checkengine_probes.system.errors import BadRequest


@dataclass(frozen=True)
class Constraint:
    schema: Mapping[str, Any] | None = None  # the JSON schema of an answer in text
    tools: Sequence[Tool] = ()  # in OpenAI's shape, where `function.strict` binds the arguments
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the reply is exactly one call, to this tool
    parallel_tool_calls: bool = True


def grammar_for(chat: Chat, prompt: Prompt, constraint: Constraint) -> str | None:
    """A value for `Sampling.grammar`, or None if the reply is free. Call it in a thread."""
    strict = any(tool["function"].get("strict") for tool in constraint.tools)
    loose = Constraint(tools=constraint.tools)
    if constraint.tools and (strict or constraint != loose):
        raise BadRequest("tools", "cannot be enforced")
    return None if constraint.schema is None else f"start: %json {json.dumps(constraint.schema)}"
