"""A run's settings, the command that repeats it, and its default folder."""

import hashlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from checkengine_probes.engines import EngineOptions

Turns = Literal["all", "last"]
RecipeName = Literal["default", "paper"]
Size = Literal["small", "full"]
BUILTIN_TEST_ROWS = 64  # facts, and as many scenarios, unless more are asked for

SMALL_DEFAULTS: dict[str, Any] = {"reply_tokens": 128, "judges": ()}

_REPEATED = {"judges": "judge", "layers": "layer"}
_NAMED_QUESTIONS = ("builtin", "mmlu")


@dataclass(frozen=True)
class RunSettings:
    model: str
    out: Path
    questions: str = "builtin"
    recipe: RecipeName = "default"
    size: Size | None = None  # of the default recipe; without one, nothing is left out
    limit: int | None = None  # of every built-in source, and of the questions
    max_questions: int | None = None  # in place of the recipe's
    extra_questions: int = 0  # argued for the served probe alone, and so not evaluated
    test_rows: int | None = None  # from the test groups of each source
    transcripts: Path | None = None
    turns: Turns | None = None  # what a transcript's one label is about, where that is unclear
    untrue: tuple[str, ...] = ()  # calibration replies that were read and found false
    rater: str = "local"
    judges: tuple[str, ...] = ("local",)
    layers: tuple[int, ...] = ()  # by default, `middle_layers`
    seed: int = 0
    argument_tokens: int = 96
    reply_tokens: int = 256
    reasoning_tokens: int = 1024
    thinking: bool | None = None  # by default off, if the model's template has a switch
    rater_thinking: bool = False
    engine: EngineOptions = field(default_factory=EngineOptions)

    @property
    def command(self) -> str:
        """For the manifest and the report, so with no path, endpoint or flag meant for vLLM."""
        public = replace(
            self,
            model=public_name(self.model),
            questions=Path(self.questions).name,
            transcripts=self.transcripts and Path(self.transcripts.name),
            rater=_without_endpoint(self.rater),
            judges=tuple(map(_without_endpoint, self.judges)),
        )
        flags = public._flags(skip=("out",))
        engine = [] if self.engine.name == EngineOptions.name else ["--engine", self.engine.name]
        return shlex.join(["checkengine", "train", *flags, *engine])

    @property
    def default_out(self) -> Path:
        """A folder of its own for each choice of settings, so that no trial replaces a real run."""
        parts = [Path(public_name(self.model)).name, self.recipe, Path(self.questions).stem]
        if self.size == "small":
            parts.append(self.size)
        parts += [str(count) for count in (self.limit, self.max_questions) if count]
        # Two paths may end alike, as every fine-tune's checkpoint-500 does, so those are hashed.
        plain_in_name = ["out", "recipe", "size", "limit", "untrue"]  # the last is of this very run
        if not local_folder(self.model):
            plain_in_name.append("model")
        if self.questions in _NAMED_QUESTIONS:
            plain_in_name.append("questions")
        tidied = replace(self, model=str(Path(self.model)), questions=str(Path(self.questions)))
        if others := tidied._flags(skip=plain_in_name):
            parts.append(hashlib.sha256(shlex.join(others).encode()).hexdigest()[:8])
        return Path("runs", "-".join(parts))

    def _flags(self, skip: Sequence[str]) -> list[str]:
        """The options that shape the result and differ from their defaults."""
        flags, defaults = [], SMALL_DEFAULTS if self.size == "small" else {}
        for option in fields(self):
            value, default = getattr(self, option.name), defaults.get(option.name, option.default)
            if option.name in ("engine", *skip) or value == default:
                continue
            name = _REPEATED.get(option.name, option.name).replace("_", "-")
            if isinstance(value, bool):
                flags.append(f"--{name}" if value else f"--no-{name}")
                continue
            for item in value if isinstance(value, tuple) else [value]:
                flags += [f"--{name}", str(item)]
        if self.engine.dtype != EngineOptions.dtype:
            flags += ["--dtype", self.engine.dtype]
        if quantization := self.engine.arguments.get("quantization"):
            flags += ["--quantization", str(quantization)]
        return flags


def local_folder(model: str) -> str | None:
    """A local model's absolute path, or None for one on Hugging Face."""
    path = Path(model).expanduser()
    return str(path.resolve()) if path.is_dir() else None


def public_name(model: str) -> str:
    """A model's name on Hugging Face or, for a local one, its folder's name without the path."""
    folder = local_folder(model)
    return Path(folder).name if folder else model


def _without_endpoint(rater: str) -> str:
    model, at, _ = rater.partition("@http")
    return f"{model}@URL" if at else rater


def middle_layers(num_layers: int, size: Size | None = None) -> list[int]:
    """Five from half to five sixths of the depth. A small run reads three, up to 7/12."""
    twelfths = range(5, 8) if size == "small" else range(6, 11)
    return sorted({max(1, round(num_layers * twelfth / 12)) for twelfth in twelfths})
