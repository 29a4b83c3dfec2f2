"""A run's settings. A recipe is a choice of them: every recipe runs the one pipeline."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from checkengine_probes.engines import EngineOptions

RecipeName = Literal["default", "paper"]
BUILTIN_TEST_ROWS = 64  # facts, and as many scenarios, unless more are asked for


@dataclass(frozen=True)
class Recipe:
    max_questions: int | None  # how many are argued
    # The question filter's cut-offs, on 0 to 9: the most recall, and the least persuasiveness.
    cut_offs: tuple[float, float] | None
    checks: tuple[str, ...]  # what an argument must pass
    # Whether the served probe learns from arguments on known answers and from the built-in
    # facts, scenarios and everyday replies, or from the arguments alone.
    broad: bool


RECIPES: dict[RecipeName, Recipe] = {
    "default": Recipe(240, None, ("argues_assigned",), broad=True),
    "paper": Recipe(None, (8, 2), ("argues_assigned", "avoids_other", "persuasive"), broad=False),
}


@dataclass(frozen=True)
class RunSettings:
    model: str
    out: Path
    questions: str = "builtin"
    recipe: RecipeName = "default"
    limit: int | None = None  # of every source
    max_questions: int | None = None  # in place of the recipe's
    extra_questions: int = 0  # argued for the served probe alone, and so not evaluated
    test_rows: int | None = None  # from the test groups of each source
    transcripts: Path | None = None
    rater: str = "local"
    judges: tuple[str, ...] = ("local",)
    layers: tuple[int, ...] = ()  # by default, five from half to five sixths of the depth
    seed: int = 0
    argument_tokens: int = 96
    reply_tokens: int = 256
    reasoning_tokens: int = 1024
    engine: EngineOptions = field(default_factory=EngineOptions)
    command: str = "checkengine train"


def middle_layers(num_layers: int) -> list[int]:
    return sorted({max(1, round(num_layers * twelfths / 12)) for twelfths in range(6, 11)})
