"""A request's options for the chat template, above all whether the model thinks."""

import re
from collections.abc import Mapping
from types import MappingProxyType

from checkengine_probes.system.errors import BadRequest

Options = Mapping[str, object]

SWITCH = "enable_thinking"
THINKING_ON: Options = MappingProxyType({SWITCH: True})
THINKING_OFF: Options = MappingProxyType({SWITCH: False})
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_PLAIN_WORDS = re.compile(r"[A-Za-z0-9 .,:_-]{0,64}")


def template_options(
    chat_template_kwargs: Mapping[str, object] | None = None, reasoning_effort: str | None = None
) -> Options:
    """Check what a request gives, and join it. An effort other than "none" turns thinking on.

    Values are switches, numbers or a few plain words, so that none can hold a chat marker.
    """
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise BadRequest("chat_template_kwargs", "must be an object")
    given = {k: value for k, value in (chat_template_kwargs or {}).items() if value is not None}
    for name, value in given.items():
        field = f"chat_template_kwargs.{name}"
        if name == SWITCH and not isinstance(value, bool):
            raise BadRequest(field, "must be true or false")
        is_words = isinstance(value, str) and _PLAIN_WORDS.fullmatch(value)
        if not (is_words or isinstance(value, int | float)):
            raise BadRequest(field, "must be true, false, a number or a few plain words")
    effort = given.pop("reasoning_effort", reasoning_effort)
    if effort is None:
        return given
    if effort not in EFFORTS:
        raise BadRequest("reasoning_effort", f"must be one of {', '.join(EFFORTS)}")
    if effort == "none":
        return {SWITCH: False} | given
    return {SWITCH: True, "reasoning_effort": effort} | given
