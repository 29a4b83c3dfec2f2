"""Gives an unquoted argument its type, from its tool's schema."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import from_json


def schema_of(tools: Sequence[Mapping[str, Any]], name: str, key: str) -> object:
    for tool in tools:
        match tool:
            case {"function": {"name": named, "parameters": {"properties": dict(known)}}} if (
                named == name
            ):
                return known.get(key)
    return None


def types_of(schema: object) -> list[object]:
    """The JSON types that a schema names."""
    match schema:
        case {"type": list(types)}:
            return types
        case {"type": single}:
            return [single]
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return [named for option in options for named in types_of(option)]
        case {"enum": list(values)} if all(isinstance(value, str) for value in values):
            return ["string"]
    return []


# Qwen3-Coder and Qwen3.5 were trained on Python's spelling.
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def typed(text: str, schema: object) -> Any:
    types = types_of(schema)
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    if text.strip() in _PYTHON_WORDS:
        return _PYTHON_WORDS[text.strip()]
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return text
