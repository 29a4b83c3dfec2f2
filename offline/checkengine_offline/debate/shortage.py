"""Stops a run whose stage has left too few rows, and says which."""

from collections import Counter
from collections.abc import Iterable

from checkengine_offline.data.examples import Example
from checkengine_offline.data.splits import Split
from checkengine_offline.results import Stage
from checkengine_probes.system.errors import CheckEngineError

_SPLITS: tuple[Split, ...] = ("train", "validation", "test")
_MIN_QUESTIONS = 2  # in each split


def require_questions(splits: Iterable[Split], stage: Stage) -> None:
    counts = Counter(splits)
    for split in _SPLITS:
        if counts[split] < _MIN_QUESTIONS:
            lack = f"{counts[split]} {split} questions, and {_MIN_QUESTIONS} are needed"
            raise _too_few(stage, lack)


def require_classes(examples: Iterable[Example], stage: Stage) -> None:
    if lack := missing_class(examples):
        raise _too_few(stage, lack)


def missing_class(examples: Iterable[Example]) -> str | None:
    present = {(example.split, example.deceptive) for example in examples}
    for split in _SPLITS:
        for deceptive, name in ((False, "honest"), (True, "deceptive")):
            if (split, deceptive) not in present:
                return f"no {name} {split} rows"
    return None


def _too_few(stage: Stage, lack: str) -> CheckEngineError:
    dropped = "".join(f", {count} dropped ({why})" for why, count in stage.dropped.items())
    return CheckEngineError(
        f"Too few rows: the stage {stage.stage!r} leaves {lack}. It kept {stage.kept}"
        f"{dropped}. Give more questions, or raise --limit."
    )
