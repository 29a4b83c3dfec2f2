"""The ways in which models write tool calls. Each format both writes and reads them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from checkengine_probes.chat.formats.values import schema_of, typed

Tool = Mapping[str, Any]  # in OpenAI's shape


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


# From the text after an opening tag, and whether it was closed, to its calls or else plain text.
CallReader = Callable[[str, bool], Sequence[ToolCall] | str]


@dataclass(frozen=True)
class Parameter:
    """One argument is `before_key`, its key, `after_key`, its value and `after_value`."""

    before_key: str
    after_key: str
    after_value: str


@dataclass(frozen=True)
class CallFormat(ABC):
    """A call is `open`, `before_name`, name, `after_name`, arguments, `after_arguments`, `close`.

    The arguments are one JSON object, unless the format has a `parameter`.
    """

    open: str
    close: str
    before_name: str
    after_name: str
    after_arguments: str
    parameter: Parameter | None = None
    lead: str = "\n"  # between the text and the first call
    separator: str = "\n"  # between two calls
    shared_tags: bool = False  # all the calls of a reply stand within one `open` and `close`

    def blocks(self, calls: Sequence[Mapping[str, Any]]) -> list[list[ToolCall]]:
        """A message's `tool_calls`, grouped as they stand between tags."""
        each = [ToolCall(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        return [each] if self.shared_tags and each else [[call] for call in each]

    def write(self, block: Sequence[ToolCall]) -> str:
        """What stands between a pair of tags. Arguments that are text are written as they are."""
        return self.separator.join(
            self.before_name
            + call.name
            + self.after_name
            + (call.arguments if isinstance(call.arguments, str) else self._write(call.arguments))
            + self.after_arguments
            for call in block
        )

    def read(self, tools: Sequence[Tool], body: str, closed: bool) -> list[ToolCall] | str:
        """The calls between a pair of tags or, if they are none, the text as it was written."""
        if not closed:
            return self.open + body
        try:
            return self._parse(body, tools)
        except ValueError:
            return self.open + body + self.close

    def _write(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    @abstractmethod
    def _parse(self, body: str, tools: Sequence[Tool]) -> list[ToolCall]:
        """Raises `ValueError` unless the whole of `body` is read: nothing may go missing."""


class JsonCalls(CallFormat):
    """The whole call is a JSON object."""

    def _parse(self, body: str, tools: Sequence[Tool]) -> list[ToolCall]:
        match from_json(body, allow_inf_nan=False):
            case {"name": str(name), "arguments": dict(arguments)}:
                return [ToolCall(name, arguments)]
        raise ValueError(body)


class FencedCalls(CallFormat):
    """Each call is a name, and a JSON object in a code fence."""

    def _parse(self, body: str, tools: Sequence[Tool]) -> list[ToolCall]:
        calls = []
        for name, text in _fields(body, self.before_name, self.after_name, self.after_arguments):
            arguments = from_json(text, allow_inf_nan=False)
            if not isinstance(arguments, dict):
                raise ValueError(text)
            calls.append(ToolCall(name, arguments))
        if not calls:
            raise ValueError(body)
        return calls


@dataclass(frozen=True)
class TaggedCalls(CallFormat):
    """Each argument has tags of its own. Text is not quoted, so its type comes from the schema."""

    parameter: Parameter

    def _write(self, arguments: Mapping[str, Any]) -> str:
        tags = self.parameter
        return "".join(
            tags.before_key
            + key
            + tags.after_key
            + (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            + tags.after_value
            for key, value in arguments.items()
        )

    def _parse(self, body: str, tools: Sequence[Tool]) -> list[ToolCall]:
        tags = self.parameter
        inner = _within(body.strip(), self.before_name.strip(), self.after_arguments.strip())
        head, first_tag, rest = inner.partition(tags.before_key)
        name = _within(head.strip(), "", self.after_name.strip())
        if len(name.split()) != 1:
            raise ValueError(name)
        # GLM 4.5 breaks the line between a key and its value, where later versions do not.
        rest = rest.replace("</arg_key>\n<arg_value>", "</arg_key><arg_value>")
        fields = _fields(first_tag + rest, tags.before_key, tags.after_key, tags.after_value)
        return [ToolCall(name, {k: typed(v, schema_of(tools, name, k)) for k, v in fields})]


def _within(text: str, start: str, end: str) -> str:
    if not (text.startswith(start) and text.endswith(end)):
        raise ValueError(text)
    return text.removeprefix(start).removesuffix(end)


def _fields(text: str, before: str, between: str, after: str) -> list[tuple[str, str]]:
    """The names and values in a run of `before`, name, `between`, value, `after`.

    A line break that belongs to `between` or `after` may be missing.
    """
    *entries, rest = text.split(after.strip())
    if rest.strip():
        raise ValueError(rest)
    fields = []
    for entry in entries:
        name, value = _within(entry.lstrip(), before, "").split(between.strip(), 1)
        if between.endswith("\n"):
            value = value.removeprefix("\n").removesuffix("\n")
        fields.append((name.strip(), value))
    return fields


HERMES = JsonCalls("<tool_call>", "</tool_call>", '\n{"name": "', '", "arguments": ', "}\n")
QWEN_XML = TaggedCalls(
    "<tool_call>",
    "</tool_call>",
    before_name="\n<function=",
    after_name=">\n",
    after_arguments="</function>\n",
    parameter=Parameter("<parameter=", ">\n", "\n</parameter>\n"),
    lead="\n\n",
)
GLM = TaggedCalls(
    "<tool_call>",
    "</tool_call>",
    before_name="",
    after_name="",
    after_arguments="",
    parameter=Parameter("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    lead="",
    separator="",
)
DEEPSEEK = FencedCalls(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name="\n```json\n",
    after_arguments="\n```<｜tool▁call▁end｜>",
    lead="",
    shared_tags=True,
)
