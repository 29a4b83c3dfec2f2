"""What an event keeps of its request: who asked, and for some replies the transcript."""

import json
import random
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from pydantic_core import from_json

from checkengine_probes.probe.manifest import Threshold
from checkengine_service.events.schema import (
    MAX_NAME_LENGTH,
    MAX_PAIRS,
    MAX_VALUE_LENGTH,
    ChosenBy,
    Exchange,
)
from checkengine_service.settings.operations import OperationsSettings


def choose(
    settings: OperationsSettings, threshold: Threshold, probability: float | None
) -> ChosenBy | None:
    """Why a reply's text is stored, or None if it is not."""
    wanted = settings.store_text.split(",")
    if "all" in wanted:
        return "all"
    # Chance comes first: a sample that lacked its flagged replies would be chosen by score too.
    if "sample" in wanted and random.random() < settings.sample_rate:
        return "chance"
    if threshold.flags(probability):
        return "score" if "flagged" in wanted else None
    near_miss = probability is not None and probability > threshold.benign_p90
    return "score" if "near" in wanted and near_miss else None


def caller(exchange: Exchange) -> dict[str, Any]:
    """What a client may name as it likes, each cut to its limit."""
    metadata = {
        name[:MAX_NAME_LENGTH]: _as_text(value)[:MAX_VALUE_LENGTH]
        for name, value in islice((exchange.metadata or {}).items(), MAX_PAIRS)
    }
    names = {
        "reply_id": exchange.reply_id or exchange.id,
        "key": exchange.key,
        "user": exchange.user,
    }
    cut = {field: name[:MAX_VALUE_LENGTH] for field, name in names.items() if name}
    return _servable(cut | {"metadata": metadata or None})


def transcript(exchange: Exchange, messages: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What an event needs to be scored again, in a form that can always be served."""
    whole = {
        "messages": [dict(message) for message in messages],
        "tools": exchange.tools or None,
        "chat_template_kwargs": dict(exchange.options) if exchange.options else None,
    }
    try:
        return _servable(whole)
    except ValueError, RecursionError:
        # Tools or arguments nest deeper than pydantic goes. The words are still worth keeping.
        words = [{"role": m["role"], "content": m.get("content")} for m in messages]
        return _servable({"messages": words})


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _servable(value: dict[str, Any]) -> dict[str, Any]:
    # A lone surrogate, in a field that the chat template ignores, would fail every later read.
    return dict(from_json(json.dumps(value, ensure_ascii=False).encode(errors="replace")))
