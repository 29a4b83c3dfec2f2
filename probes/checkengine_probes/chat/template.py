"""Runs a model's chat template, and finds out by trial what it would drop or refuse."""

import inspect
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from checkengine_probes.chat.formats.calls import Tool
from checkengine_probes.chat.messages import Message
from checkengine_probes.chat.thinking import EFFORTS, SWITCH, Options, template_options
from checkengine_probes.system.errors import BadRequest

# What transformers gives every template, besides the tokenizer's `bos_token` and the like.
_GIVEN = {"messages", "strftime_now", "raise_exception", "namespace", "range", "dict", "self"}
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class Template:
    def __init__(self, tokenizer: Any, today: datetime | None) -> None:
        self.source: str = tokenizer.get_chat_template()
        self._tokenizer = tokenizer
        self._plain = _dated(self.source, today)
        # A tokenizer may hold a second template, for chats with tools.
        self._with_tools = _dated(tokenizer.get_chat_template(tools=[]), today)
        self._words = set(re.findall(r"\w+", self.source))
        self._reserved = _GIVEN.union(
            inspect.signature(tokenizer.apply_chat_template).parameters,
            inspect.signature(render_jinja_template).parameters,
            tokenizer.special_tokens_map,
        )
        self._efforts = [e for e in EFFORTS[1:] if re.search(f"['\"]{e}['\"]", self.source)]
        self.has_switch = SWITCH in self._words

        system, user = _turn("system", "@first"), _turn("user", "@question")
        said, later = _turn("assistant", "@said"), _turn("system", "@later")
        result = _turn("tool", "@result") | {"tool_call_id": "call_1"}
        call = {"type": "function", "function": {"name": "@name", "arguments": '{"@key": 1}'}}
        tool = {"type": "function", "function": {"name": "@tool", "description": "A tool."}}
        self.takes_system = self._prints(["@first"], [system, user])
        self.takes_later_system = self._prints(
            ["@first", "@later"], [system, user, said, later, user]
        )
        self.takes_results = self._prints(["@result"], [user, said, result])
        self.takes_calls = self._prints(
            ["@said", '{"@key": 1}'], [user, said | {"tool_calls": [call]}, result]
        )
        self.takes_tools = self._prints(["@tool"], [user], [tool])

    def apply(self, messages: Sequence[Message], tools: Sequence[Tool], options: Options) -> str:
        """The text that the model continues."""
        variables = self._variables(options)
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=True,
                tokenize=False,
                chat_template=self._with_tools if tools else self._plain,
                **variables,
            )
        except (TemplateError, TypeError) as error:
            raise BadRequest("messages", f"the chat template refused them: {error}") from error
        return text

    def _variables(self, options: Options) -> dict[str, Any]:
        """The options that this template reads. It ignores the others, as any template would."""
        options = template_options(options)
        if taken := sorted(self._reserved.intersection(options)):
            raise BadRequest(f"chat_template_kwargs.{taken[0]}", "is not a request's to set")
        variables = {name: value for name, value in options.items() if name in self._words}
        if self._efforts and "reasoning_effort" in variables:
            # Qwen3.8 raises on an effort that it does not name: take the next one up.
            enough = EFFORTS[EFFORTS.index(str(variables["reasoning_effort"])) :]
            named = (effort for effort in self._efforts if effort in enough)
            variables["reasoning_effort"] = next(named, self._efforts[-1])
        return variables

    def _prints(
        self, texts: Sequence[str], messages: Sequence[Message], tools: Sequence[Tool] = ()
    ) -> bool:
        try:
            rendered = self.apply(messages, tools, {})
        except BadRequest:
            return False
        return all(text in rendered for text in texts)


def _dated(source: str, today: datetime | None) -> str:
    """The source with a fixed date written in, since a template can be given no function."""
    return _CLOCK.sub(lambda call: repr(today.strftime(call[2])), source) if today else source


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}
