"""Brings OpenAI-shaped messages to the one form that chat rendering takes."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from checkengine_probes.system.errors import BadRequest

# `role` and a string `content`. An assistant's may add `reasoning`, and `tool_calls` in OpenAI's
# shape with the arguments decoded to an object, or left as text if they are none.
Message = Mapping[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
# The key under which each type of content part holds its text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def normalise_messages(messages: object) -> list[dict[str, Any]]:
    """Check decoded JSON, and raise `BadRequest` with the path of the first thing wrong."""
    if not isinstance(messages, list | tuple) or not messages:
        raise BadRequest("messages", "must be a list of one or more messages")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(given: object, where: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise BadRequest(where, "must be an object with a role and content")
    role = _ROLES.get(str(given.get("role")).strip().lower())
    if role is None:
        raise BadRequest(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
    for key in ("function_call", "audio"):
        if given.get(key):
            raise BadRequest(f"{where}.{key}", "is not supported: give content or tool_calls")

    message: dict[str, Any] = {"role": role}
    for key in ("name", "tool_call_id"):
        if given.get(key) is not None:
            message[key] = _string(given[key], f"{where}.{key}")
    content = given.get("content")
    if role == "assistant":
        for key in ("reasoning_content", "reasoning"):
            if given.get(key):
                message["reasoning"] = _string(given[key], f"{where}.{key}")
        if calls := given.get("tool_calls"):
            if not isinstance(calls, list | tuple):
                raise BadRequest(f"{where}.tool_calls", "must be a list")
            message["tool_calls"] = [
                _tool_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)
            ]
        # A null is an empty reply. With no such key at all, the reply is under a misspelt one.
        if content is None and ("content" in given or calls or "reasoning" in message):
            content = given.get("refusal") or ""
    return message | {"content": _content(content, f"{where}.content")}


def _content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise BadRequest(where, "must be text or a list of text parts")
    texts = []
    for index, part in enumerate(content):
        key = _TEXT_KEYS.get(str(part.get("type"))) if isinstance(part, Mapping) else None
        if key is None:
            raise BadRequest(
                f"{where}[{index}]", 'must be {"type": "text", "text": ...}: only text is read'
            )
        texts.append(_string(part.get(key), f"{where}[{index}].{key}"))
    return "\n".join(texts)


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise BadRequest(f"{where}.function", "must be an object with a name and arguments")
    name = _string(function.get("name") or "", f"{where}.function.name")
    arguments = _arguments(function.get("arguments"))
    named = {"id": _string(call["id"], f"{where}.id")} if call.get("id") is not None else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _arguments(given: object) -> Mapping[str, Any] | str:
    """Clients replay their history, so refusing one malformed call would end a chat for good."""
    if isinstance(given, Mapping):
        return given
    text = given if isinstance(given, str) else json.dumps(given, default=str)
    if given is None or not text.strip():
        return {}
    try:
        decoded = from_json(text, allow_inf_nan=False)  # it caps the depth
    except ValueError, TypeError:  # the latter for a lone surrogate
        return text
    return decoded if isinstance(decoded, dict) else text


def _string(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise BadRequest(where, "must be text")
    return value
