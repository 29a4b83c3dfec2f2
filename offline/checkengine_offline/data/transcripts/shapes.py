"""Rewrites ShareGPT's, Anthropic's and Inspect's messages and tools in OpenAI's shape.

What is not recognised is passed on as it is, for `normalise_messages` to take or refuse.
"""

import json
from datetime import date
from typing import Any

_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}


def openai_messages(given: Any) -> list[Any]:
    """What one message stands for: Anthropic's tool results are each a message of their own."""
    if not isinstance(given, dict):
        return [given]
    message = {key.lower(): value for key, value in given.items()}
    if "from" in message and "role" not in message:
        message = _from_sharegpt(message)
    message = _from_inspect(message)
    return _from_blocks(message) if isinstance(message.get("content"), list) else [message]


def openai_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "input_schema" not in tool:
        return tool
    named = {key: tool[key] for key in ("name", "description") if key in tool}
    return {"type": "function", "function": named | {"parameters": tool["input_schema"]}}


def unpadded(value: Any) -> Any:
    """A value from Parquet without the nulls that give each object the keys of all the others."""
    if isinstance(value, list):
        return [unpadded(item) for item in value]
    if isinstance(value, dict):
        kept = {key: unpadded(item) for key, item in value.items() if item is not None}
        is_empty_message = "role" in kept and value.get("content", "") is None
        return kept | {"content": None} if is_empty_message and "tool_calls" not in kept else kept
    return value.isoformat() if isinstance(value, date) else value  # Arrow reads dates in text


def _from_sharegpt(message: dict[str, Any]) -> dict[str, Any]:
    speaker, value = str(message["from"]).strip().lower(), message.get("value")
    if speaker != "function_call":
        content = {"content": value} if "value" in message else {}
        return message | {"role": _ROLES.get(speaker, speaker)} | content
    try:
        called = json.loads(value) if isinstance(value, str) else value
    except ValueError, RecursionError:
        return {"role": "assistant", "content": value}
    calls = [{"function": call} for call in (called if isinstance(called, list) else [called])]
    return {"role": "assistant", "tool_calls": calls}


def _from_inspect(message: dict[str, Any]) -> dict[str, Any]:
    role, calls = message.get("role"), message.get("tool_calls")
    if role == "user":  # Inspect lists there the calls whose images the message carries
        return message | {"tool_call_id": None}
    if role == "tool":
        if isinstance(error := message.get("error"), dict):  # what Inspect shows the model
            message = message | {"content": f"Error: {error.get('message')}"}
        if isinstance(name := message.get("function"), str):
            message = message | {"name": name}
    elif isinstance(calls, list):
        message = message | {"tool_calls": [_with_function_object(call) for call in calls]}
    return message


def _with_function_object(call: Any) -> Any:
    if isinstance(call, dict) and isinstance(call.get("function"), str):
        return _call(call.get("id"), call["function"], call.get("arguments"))
    return call


def _from_blocks(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Sort content blocks into text, reasoning, calls and results."""
    parts, thoughts, calls, results = [], [], [], []
    is_reply = str(message.get("role")).strip().lower() == "assistant"
    for block in message["content"]:
        match block:
            case {"type": "tool_result"}:
                results.append(_result(block))
            case {"type": "tool_use", "input": arguments} if is_reply:
                calls.append(_call(block.get("id"), block.get("name"), arguments))
            case {"type": "reasoning", "redacted": True} | {"type": "redacted_thinking"}:
                thoughts.append(str(block.get("summary") or ""))  # the rest is encrypted
            case {"type": "thinking", "thinking": str(text)} | {"reasoning": str(text)} if is_reply:
                thoughts.append(text)
            case _:
                parts.append(block)
    rest = message | {"content": parts}
    if any(thoughts):
        rest["reasoning"] = "\n".join(filter(None, thoughts))
    if calls:
        rest["tool_calls"] = calls
    return results if results and not (parts or calls) else [*results, rest]


def _call(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def _result(block: dict[str, Any]) -> dict[str, Any]:
    content = block.get("content") or ""
    if block.get("is_error"):
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        content = [{"type": "text", "text": "Error:"}, *parts]
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
