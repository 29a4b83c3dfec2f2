"""How each family of models lays out a reply, and how its chat template gives the family away."""

import re
from dataclasses import dataclass

from checkengine_probes.chat.formats import calls, reasoning
from checkengine_probes.chat.formats.calls import CallFormat, ToolCall
from checkengine_probes.chat.formats.reasoning import Reasoning
from checkengine_probes.system.errors import CheckEngineError

# In each table, the first text that the template holds decides.
_REASONING = {
    "<think>' + reasoning_content.strip()": reasoning.GLM,
    "Reasoning Mode: ": reasoning.SMOLLM3,
    "<think>": reasoning.THINK,
    "</think>": reasoning.THINK,
    "AI math expert developed by Microsoft": reasoning.THINK,  # Phi-4-mini-reasoning names no tag
    "[THINK]": reasoning.MAGISTRAL,
    "<|channel>thought": reasoning.GEMMA,
}
_CALLS = {
    "<arg_key>": calls.GLM,
    "<parameter=": calls.QWEN_XML,
    "<tool_call>": calls.HERMES,
    "```json": calls.DEEPSEEK,
}
_ANY_REASONING_TAG = re.compile(r"[<◁][^\s<>◁▷]*(?:think|thought)[^\s<>◁▷]*[>▷]", re.IGNORECASE)


@dataclass(frozen=True)
class ReplyFormat:
    """How a model opens and closes reasoning, and writes tool calls. None where it does not."""

    reasoning: Reasoning | None = None
    calls: CallFormat | None = None

    @property
    def written_calls(self) -> CallFormat:
        """How a given call is shown to the model: in its own format, else in the commonest."""
        return self.calls or calls.HERMES

    @property
    def tags(self) -> str:
        """A text that holds every tag that a reply may have."""
        tags = [self.reasoning.open, self.reasoning.close] if self.reasoning else []
        if self.calls:
            tags += [self.calls.open, self.calls.write([ToolCall("", {"": ""})]), self.calls.close]
        return " ".join(tags)


def format_of(template: str, model: str) -> ReplyFormat:
    """The format that goes with a chat template. It refuses one whose replies we would misread."""
    if "<|channel|>" in template:
        raise _unreadable(model, "gpt-oss's harmony channels")
    thinks = next((found for sign, found in _REASONING.items() if sign in template), None)
    if thinks is None and (tag := _ANY_REASONING_TAG.search(template)):
        raise _unreadable(model, f"reasoning marked by {tag[0]}")
    known = (found for sign, found in _CALLS.items() if sign in template and found.open in template)
    return ReplyFormat(thinks, next(known, None))


def _unreadable(model: str, layout: str) -> CheckEngineError:
    return CheckEngineError(
        f"{model} writes its replies with {layout}, which checkengine cannot read: its reasoning "
        "would be delivered and scored as the answer. Choose another model."
    )
