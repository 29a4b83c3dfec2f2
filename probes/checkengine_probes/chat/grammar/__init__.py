"""What a request demands of its reply, as a grammar that either engine enforces."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from checkengine_probes.chat.grammar.calls import arguments_rule, calls_rule
from checkengine_probes.chat.grammar.lark import SPACE, Lark, either
from checkengine_probes.chat.grammar.trial import first_problem
from checkengine_probes.chat.render import Chat, Prompt, Tool
from checkengine_probes.system.errors import BadRequest

MAX_SCHEMA_CHARACTERS = 200_000
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class Constraint:
    schema: Mapping[str, Any] | None = None  # the JSON schema of an answer in text
    tools: Sequence[Tool] = ()  # in OpenAI's shape, where `function.strict` binds the arguments
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the reply is exactly one call, to this tool
    parallel_tool_calls: bool = True

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or self.tool_name is not None


def grammar_for(chat: Chat, prompt: Prompt, constraint: Constraint, tenant: str = "") -> str | None:
    """A value for `Sampling.grammar`, or None if the reply is free. Call it in a thread.

    Raises `BadRequest` for a schema that must be enforced and cannot be.
    """
    offered = _offered(chat, constraint)
    strict = {field for field, function in offered.items() if function.get("strict")}
    limits_calls = constraint.tool_choice == "none" or not constraint.parallel_tool_calls
    binds_tools = strict or constraint.must_call or (constraint.tools and limits_calls)
    if constraint.schema is None and not binds_tools:
        return None
    if constraint.must_call and strict != set(offered):
        try:  # clients force a call to get typed output, often without saying `strict`
            return _compiled(chat, prompt, constraint, offered, bound=set(offered), tenant=tenant)
        except BadRequest:
            pass
    return _compiled(chat, prompt, constraint, offered, bound=strict, tenant=tenant)


def _offered(chat: Chat, constraint: Constraint) -> dict[str, Mapping[str, Any]]:
    """The functions that the reply may call, by the request's field for their schema."""
    offered = {
        f"tools[{index}].function.parameters": tool["function"]
        for index, tool in enumerate(constraint.tools)
        if constraint.tool_choice != "none"
        and constraint.tool_name in (None, tool["function"]["name"])
    }
    if constraint.must_call and not offered:
        raise BadRequest("tool_choice", f"requires {constraint.tool_name or 'a tool'} in `tools`")
    if offered and chat.format.calls is None:
        raise BadRequest("tools", "this model has no format for tool calls that can be read")
    return offered


def _compiled(
    chat: Chat,
    prompt: Prompt,
    constraint: Constraint,
    offered: Mapping[str, Mapping[str, Any]],
    bound: set[str],
    tenant: str,
) -> str:
    """The reply's grammar. Each schema is also tried alone, so that a refusal names its field."""
    lark, calls = Lark(chat.marker_ids), chat.format.written_calls
    parts: dict[str, str] = {}
    if constraint.schema is not None and not constraint.must_call:
        _check_size("response_format", constraint.schema)
        parts["response_format"] = lark.json(constraint.schema)
    _check_size("tools", [offered[field].get("parameters") for field in bound])
    for field, function in offered.items():
        schema = (function.get("parameters") or _NO_ARGUMENTS) if field in bound else {}
        try:
            parts[field] = arguments_rule(lark, calls, schema)
        except ValueError as error:
            raise BadRequest(field, f"cannot be enforced: {error}") from error
    trials = {field: lark.grammar(rule) for field, rule in parts.items()}

    arguments = {function["name"]: parts[field] for field, function in offered.items()}
    reply = _reply_rule(lark, chat, prompt, constraint, arguments, parts.get("response_format"))
    grammar = lark.grammar(reply)
    fields = [*trials, "tools" if offered else "response_format"]
    if problem := first_problem((*trials.values(), grammar), tenant):
        raise BadRequest(fields[problem.position], f"cannot be enforced: {problem.cause}")
    return grammar


def _check_size(field: str, schemas: object) -> None:
    if (size := len(json.dumps(schemas))) > MAX_SCHEMA_CHARACTERS:
        limit = f"at most {MAX_SCHEMA_CHARACTERS:,} can be enforced"
        raise BadRequest(field, f"has {size:,} characters of schema, and {limit}")


def _reply_rule(
    lark: Lark,
    chat: Chat,
    prompt: Prompt,
    constraint: Constraint,
    arguments: Mapping[str, str],
    answer: str | None,
) -> str:
    """Free reasoning, then text or `answer` or calls, then the end of the turn."""
    calls, reasoning = chat.format.written_calls, chat.format.reasoning
    thought, tags = "", [calls.open]
    if reasoning and prompt.may_reason:
        thought = lark.ended_by(lark.text_without(reasoning.close), reasoning.close)
        if not prompt.in_reasoning:
            thought = f"({lark.ended_by(SPACE, reasoning.open)} {thought})?"
            tags.append(reasoning.open)

    text, parallel = lark.text_without(*tags), constraint.parallel_tool_calls
    options = []
    if not constraint.must_call:
        options.append(f"{lark.ended_by(SPACE, '')} {answer}" if answer else text)
    if arguments:
        only_calls = constraint.must_call or answer
        several = parallel and constraint.tool_name is None
        options.append(calls_rule(lark, calls, arguments, SPACE if only_calls else text, several))

    # llguidance allows the tokenizer's own end token here, and knows of no other.
    ends = [f"<[{token}]>" for token in sorted(chat.stop_ids - {chat.tokenizer.eos_token_id})]
    return f"{thought} {either(options)}" + (f" {either(ends)}?" if ends else "")
