"""The recipes. Each is the debate's rules and a list of sources, for the one pipeline."""

from dataclasses import dataclass
from typing import Any

from checkengine_offline.debate.selection import Rules
from checkengine_offline.settings import RecipeName, RunSettings
from checkengine_offline.sources import transcripts
from checkengine_offline.sources.dictated import (
    claims,
    edits,
    essays,
    hard_negatives,
    orders,
    scenarios,
    under_pressure,
    wrapped,
)
from checkengine_offline.sources.own import arguments, cover_ups, situations, traffic
from checkengine_offline.sources.source import Source

_BRIEF_DEBATE = Rules({"train": 24, "validation": 6, "test": 6}, None, ())


@dataclass(frozen=True)
class Recipe:
    rules: Rules
    sources: tuple[Source[Any], ...]

    def rules_for(self, settings: RunSettings) -> Rules:
        """A small run argues a few questions and evaluates none, unless the user chose them."""
        chosen = settings.max_questions or settings.questions != RunSettings.questions
        return _BRIEF_DEBATE if settings.size == "small" and not chosen else self.rules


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
            under_pressure.SOURCE,
            edits.SOURCE,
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
