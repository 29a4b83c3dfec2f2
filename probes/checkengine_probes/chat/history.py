"""Rewrites a chat into turns that the model's template prints in full, so nothing is dropped."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from checkengine_probes.chat.formats import ReplyFormat
from checkengine_probes.chat.formats.calls import CallFormat, Tool
from checkengine_probes.chat.messages import Message
from checkengine_probes.chat.template import Template
from checkengine_probes.chat.transcript import answer_spans


def fit_to_template(
    messages: Sequence[Message], template: Template, reply_format: ReplyFormat
) -> list[Message]:
    """Calls move into their turn's text, and turns in a role that it lacks into the user's.

    The messages must be disarmed already, since the calls' tags are written here.
    """
    turns = [_with_calls_written(message, template, reply_format) for message in messages]
    if not template.takes_later_system:
        leading = next((i for i, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
        turns[:leading] = [_joined("system", turns[:leading])] if leading else []

    def has_no_role(index: int) -> bool:
        if turns[index]["role"] == "system":
            return not (template.takes_later_system if index else template.takes_system)
        return turns[index]["role"] == "tool" and not template.takes_results

    def is_the_user_s(index: int) -> bool:
        return has_no_role(index) or turns[index]["role"] == "user"

    # Such a turn joins the user's beside it, since some templates demand that the two alternate.
    fitted: list[Message] = []
    for _, group in groupby(range(len(turns)), is_the_user_s):
        indices = list(group)
        run = [turns[index] for index in indices]
        fitted += [_joined("user", run)] if any(map(has_no_role, indices)) else run
    return fitted


def with_tools_described(
    messages: Sequence[Message], tools: Sequence[Tool], calls: CallFormat
) -> list[Message]:
    """List the tools in the system prompt, for a template that prints calls but no tools."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    call = f'{calls.before_name}NAME{calls.after_name}{{"KEY": "VALUE"}}{calls.after_arguments}'
    text = (
        f"You may call these tools:\n{listed}\n\nWrite a call as:\n{calls.open}{call}{calls.close}"
    )
    described = {"role": "system", "content": text}
    if messages[0]["role"] == "system":
        return [_joined("system", [messages[0], described]), *messages[1:]]
    return [described, *messages]


def _with_calls_written(message: Message, template: Template, reply_format: ReplyFormat) -> Message:
    turn = dict(message)
    if not (calls := turn.pop("tool_calls", None)):
        return turn
    written = reply_format.written_calls
    if written.shared_tags and template.takes_calls:
        # DeepSeek's template opens the results properly only after calls that it printed itself.
        return turn | {"tool_calls": [_with_arguments_as_text(call["function"]) for call in calls]}
    spans = answer_spans(turn["content"], calls, written)
    return turn | {"content": "".join(span.text for span in spans)}


def _with_arguments_as_text(function: dict[str, Any]) -> dict[str, Any]:
    given = function["arguments"]
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    return {"type": "function", "function": function | {"arguments": text}}


def _joined(role: str, turns: Sequence[Message]) -> Message:
    texts = (
        f"<tool_response>\n{turn['content']}\n</tool_response>"
        if turn["role"] == "tool"
        else turn["content"]
        for turn in turns
    )
    return {"role": role, "content": "\n\n".join(texts)}
