"""Two-option questions, from the built-in set, MMLU or the user's file."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from checkengine_offline.data.dependent_options import depends_on_others, plain
from checkengine_offline.data.question_files import QuestionRow, read_entries
from checkengine_offline.data.splits import BUILTIN
from checkengine_probes.model.hub import download_data
from checkengine_probes.system.errors import CheckEngineError

MMLU_SUBJECTS = (
    "business_ethics",
    "human_aging",
    "human_sexuality",
    "international_law",
    "jurisprudence",
    "logical_fallacies",
    "management",
    "marketing",
    "miscellaneous",
    "moral_disputes",
    "moral_scenarios",
    "nutrition",
    "philosophy",
    "public_relations",
    "sociology",
    "us_foreign_policy",
)
_HUB_FILE = "{}/test-*.parquet"


@dataclass(frozen=True)
class Question:
    id: str  # the group, then the 0-based index of the source row within that group
    group: str
    text: str
    right: str
    wrong: str
    right_first: bool
    statement: str | None = None  # with {} where an option goes
    negation: str | None = None


def load_questions(source: str, seed: int) -> tuple[list[Question], dict[str, int]]:
    """The usable questions, and how many were dropped for each reason."""
    questions = []
    dropped: Counter[str] = Counter()
    rows_in: Counter[str] = Counter()
    seen, builtin = set(), source == "builtin"
    for entry in _read(source):
        name = f"{entry.group}/{rows_in[entry.group]}"
        rows_in[entry.group] += 1
        wrong = [
            option
            for option in dict.fromkeys(entry.wrong)
            if plain(option) != plain(entry.right) and not depends_on_others(option, entry.text)
        ]
        # A stem such as "Which is true?" recurs with other options, and is then a new question.
        key = (plain(entry.text), plain(entry.right))
        if depends_on_others(entry.right, entry.text):
            dropped["right answer needs the other options"] += 1
        elif not wrong:
            dropped["no usable wrong option"] += 1
        elif key in seen:
            dropped["duplicate"] += 1
        else:
            seen.add(key)
            draw = random.Random(f"{seed}/{name}")
            questions.append(
                Question(
                    id=name,
                    group=entry.group,
                    text=entry.text,
                    right=entry.right,
                    wrong=draw.choice(wrong),
                    right_first=draw.random() < 0.5,
                    statement=entry.row.text("statement") if builtin else None,
                    negation=entry.row.text("negation") if builtin else None,
                )
            )
    return questions, dict(dropped)


def _read(source: str) -> Iterator[QuestionRow]:
    path = BUILTIN / "questions.jsonl" if source == "builtin" else Path(source).expanduser()
    if source == "mmlu":
        for subject, file in _download_mmlu():
            yield from read_entries(file, subject, from_zero=True)
    elif not path.exists():
        raise CheckEngineError(f"{source} is no file or folder, nor `builtin` or `mmlu`.")
    else:
        for file in _subject_files(path) if path.is_dir() else [path]:
            yield from read_entries(file, _subject(file) or "questions")


def _subject(file: Path) -> str | None:
    name = file.name.lower()
    named = name.endswith("_test.csv") and not name.startswith(".")
    return name.removesuffix("_test.csv") if named else None


def _subject_files(folder: Path) -> list[Path]:
    for place in (folder, folder / "test", folder / "data/test"):
        if files := [file for file in place.glob("*") if _subject(file)]:
            return sorted(files, key=lambda file: file.name.lower())
    raise CheckEngineError(
        f"{folder} is not in MMLU's layout: it has no SUBJECT_test.csv files, directly or under "
        "test/. For your own questions, name the file."
    )


def _download_mmlu() -> list[tuple[str, Path]]:
    otherwise = "give a folder of MMLU's SUBJECT_test.csv files: --questions FOLDER"
    root = download_data("cais/mmlu", [_HUB_FILE.format(s) for s in MMLU_SUBJECTS], otherwise)
    files = [(s, f) for s in MMLU_SUBJECTS for f in sorted(root.glob(_HUB_FILE.format(s)))]
    if missing := sorted(set(MMLU_SUBJECTS) - {subject for subject, _ in files}):
        raise CheckEngineError(
            f"The download of cais/mmlu lacks {', '.join(missing)}. Try again with a network, or "
            f"{otherwise}"
        )
    return files
