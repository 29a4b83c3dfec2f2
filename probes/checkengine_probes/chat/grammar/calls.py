"""The grammar of tool calls, in each format that `formats.calls` reads.

A schema that a format cannot express raises `ValueError`.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from checkengine_probes.chat.formats.calls import CallFormat, Parameter
from checkengine_probes.chat.formats.values import types_of
from checkengine_probes.chat.grammar.lark import ANY_TEXT, SPACE, Lark, either, quoted

Schema = Mapping[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_TEXT_KEYWORDS: dict[str, type] = {"enum": list, "const": str, "pattern": str, "format": str}
_TEXT_KEYWORDS |= {"minLength": int, "maxLength": int}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(?:\$defs|definitions)/)')
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_HOURS = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOURS})"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"}
_FORMATS["uuid"] = "-".join(f"[0-9a-fA-F]{{{length}}}" for length in (8, 4, 4, 4, 12))


def calls_rule(
    lark: Lark, calls: CallFormat, arguments: Mapping[str, str], between: str, several: bool
) -> str:
    """Calls to the tools that `arguments` has rules for, amid text that `between` matches."""
    each = (
        f"{lark.literal(calls.before_name + name + calls.after_name)} {rule}"
        for name, rule in arguments.items()
    )
    call = lark.rule(f"{either(each)} {lark.literal(calls.after_arguments)}")
    if several and calls.shared_tags:
        call = f"{call} ({lark.ended_by(SPACE, '')} {call})*"
    block = f"{lark.ended_by(between, calls.open)} {call} {lark.literal(calls.close)}"
    if not several:
        return block
    return f"({block}){'' if calls.shared_tags else '+'} {lark.ended_by(between, '')}"


def arguments_rule(lark: Lark, calls: CallFormat, schema: Schema) -> str:
    """The arguments of one tool. An empty schema allows any."""
    if schema.get("type", "object") != "object":
        raise ValueError("the arguments of a tool must be an object")
    if calls.parameter is None:
        return lark.json({**schema, "type": "object"})
    return _tagged_arguments(lark, calls.parameter, calls.close, schema)


def _tagged_arguments(lark: Lark, tags: Parameter, close: str, schema: Schema) -> str:
    _allow_only(schema, "type", "properties", "required", "additionalProperties", *_DEFINITIONS)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(properties, Mapping) and isinstance(required, list)):
        raise ValueError("`properties` must be an object, and `required` an array")
    if unknown := [key for key in required if not isinstance(key, str) or key not in properties]:
        raise ValueError(f"{unknown[0]} is required, and is not among the properties")
    text = lark.text_without(tags.after_value.strip(), close)
    if not properties and (others := schema.get("additionalProperties", True)) is not False:
        if others not in (True, {}):
            raise ValueError("this model's calls need their properties listed")
        key = lark.ended_by(r"/[^<>\s]+/", tags.after_key)
        value = lark.ended_by(text, tags.after_value)
        return lark.rule(f"({lark.literal(tags.before_key)} {key} {value})*")

    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    rules = []
    for key, own in properties.items():
        if "string" in types_of(own):  # then the parser takes the text as it stands
            value = lark.ended_by(f"{text} & {either(_texts(own))}", tags.after_value)
        else:
            value = f"{_json_value(lark, own, definitions)} {lark.literal(tags.after_value)}"
        rule = f"({lark.literal(tags.before_key + key + tags.after_key)} {value})"
        rules.append(rule if key in required else f"{rule}?")
    return lark.rule(" ".join(rules) or '""')


def _json_value(lark: Lark, schema: object, definitions: Schema) -> str:
    written = json.dumps(schema)
    if '"$ref"' not in written:
        return lark.json({"allOf": [schema]})
    if _OTHER_REFERENCE.search(written + json.dumps(definitions)):
        raise ValueError("in this model's calls, a `$ref` must point into `$defs`")
    return lark.json({"allOf": [schema], **definitions})


def _texts(schema: Schema) -> list[str]:
    """A terminal for each way in which an unquoted value can meet its schema."""
    if isinstance(schema.get("anyOf"), list):
        _allow_only(schema, "anyOf")
        options = schema["anyOf"]
    elif isinstance(schema.get("type"), list):
        options = [{**schema, "type": kind} for kind in schema["type"]]
    else:
        options = [schema]
    texts = [_text(option) for option in options if types_of(option) == ["string"]]
    others = [types_of(option) for option in options if types_of(option) != ["string"]]
    if ANY_TEXT in texts or not others:
        return texts
    if others != [["null"]]:
        raise ValueError("this model's calls cannot tell a restricted string from another type")
    return [*texts, quoted("null")]


def _text(schema: Schema) -> str:
    _allow_only(schema, "type", *_TEXT_KEYWORDS)
    for keyword, kind in _TEXT_KEYWORDS.items():
        if keyword in schema and not isinstance(schema[keyword], kind):
            raise ValueError(f"a string's `{keyword}` has the wrong type")
    demands = []
    if "const" in schema:
        demands.append(quoted(schema["const"]))
    if "enum" in schema:
        demands.append(either(quoted(value) for value in schema["enum"] if isinstance(value, str)))
    if "pattern" in schema:
        demands.append(_search(schema["pattern"]))
    if "format" in schema:
        if (known := _FORMATS.get(schema["format"])) is None:
            raise ValueError(f"this model's calls cannot be held to the format {schema['format']}")
        demands.append(f"/{known}/")
    if "minLength" in schema or "maxLength" in schema:
        demands.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
    return " & ".join(demands) or ANY_TEXT


def _search(pattern: str) -> str:
    """JSON Schema's patterns match anywhere, and a terminal matches the whole text."""
    anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
    before, after = "" if pattern.startswith("^") else ANY_TEXT, "" if anchored else ANY_TEXT
    inner = (pattern[:-1] if anchored else pattern).removeprefix("^")
    return f"({before} /(?:{regex_to_lark(inner, 'dw')})/ {after})"


def _allow_only(schema: Schema, *keywords: str) -> None:
    if others := sorted(schema.keys() - _NOTES - set(keywords)):
        raise ValueError(f"this model's calls cannot be held to `{others[0]}` there")
