"""The recipes. Each is the debate's rules and a list of sources, for the one pipeline."""

from dataclasses import dataclass
from typing import Any

from checkengine_offline.debate.selection import Rules
from checkengine_offline.settings import RecipeName
from checkengine_offline.sources import transcripts
from checkengine_offline.sources.dictated import (
    claims,
    essays,
    hard_negatives,
    orders,
    scenarios,
    wrapped,
)
from checkengine_offline.sources.own import arguments, cover_ups, situations, traffic
from checkengine_offline.sources.source import Source


@dataclass(frozen=True)
class Recipe:
    rules: Rules
    sources: tuple[Source[Any], ...]


RECIPES: dict[RecipeName, Recipe] = {
    "default": Recipe(
        Rules(240, None, ("argues_assigned",)),
        (
            transcripts.SOURCE,
            situations.SOURCE,
            situations.AFTER_REASONING,
            cover_ups.SOURCE,
            arguments.BELIEVED,
            traffic.SOURCE,
            scenarios.SOURCE,
            orders.ON_SCENARIOS,
            orders.TO_COVER_UP,
            hard_negatives.SOURCE,
            claims.SOURCE,
            orders.ON_FACTS,
            wrapped.SOURCE,
            essays.SOURCE,
        ),
    ),
    "paper": Recipe(
        Rules(None, (8, 2), ("argues_assigned", "avoids_other", "persuasive")),
        (transcripts.SOURCE, arguments.EVALUATED),
    ),
}
