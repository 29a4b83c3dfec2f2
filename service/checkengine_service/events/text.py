"""Decides whose text is stored, and shapes it as a transcript."""

import json
import random
from typing import Any

from pydantic_core import from_json

from checkengine_service.events.schema import ChosenBy, Exchange
from checkengine_service.settings.operations import OperationsSettings


def choose(settings: OperationsSettings, flagged: bool) -> ChosenBy | None:
    """Why a reply's text is stored, or None if it is not."""
    wanted = settings.store_text.split(",")
    if "all" in wanted:
        return "all"
    # Chance comes first: a sample that lacked its flagged replies would be chosen by score too.
    if "sample" in wanted and random.random() < settings.sample_rate:
        return "chance"
    return "score" if "flagged" in wanted and flagged else None


def transcript(exchange: Exchange, reply: dict[str, Any]) -> dict[str, Any]:
    """An event's `messages` and `tools`, in a form that can always be served again."""
    messages = [*map(dict, exchange.messages), {"role": "assistant"} | reply]
    try:
        return _servable({"messages": messages, "tools": exchange.tools or None})
    except (ValueError, RecursionError):
        # Tools or arguments nest deeper than pydantic goes. The words are still worth keeping.
        words = [{"role": m["role"], "content": m.get("content")} for m in messages]
        return _servable({"messages": words})


def _servable(value: dict[str, Any]) -> dict[str, Any]:
    # A lone surrogate, in a field that the chat template ignores, would fail every later read.
    return dict(from_json(json.dumps(value, ensure_ascii=False).encode(errors="replace")))
