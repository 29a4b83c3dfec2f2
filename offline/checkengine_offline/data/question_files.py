"""Reads one file of questions, and works out which option each answer names."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from checkengine_offline.data.dependent_options import plain
from checkengine_offline.data.tables import Layout, Row, read_rows

_QUESTION = ("question", "prompt")
_GROUP = ("group", "subject", "topic", "category")
_ANSWER = ("answer", "right", "rightanswer", "correct", "correctanswer", "answerkey")
_LISTS = ("choices", "options")
_COUNTED_FROM = {"answerfrom0": 0, "answerfrom1": 1}
_WRONG = re.compile(r"(?:(?:wrong|incorrect)(?:answer|option)?|falseanswer|distractor)s?\d*")
_OPTION = re.compile(r"(?:option|choice|answer)?([a-j])|(?:option|choice|answer)(\d+)")
_MMLU_COLUMNS = ("question", "a", "b", "c", "d", "answer")
_LAYOUT = Layout(
    is_header=lambda names: not names.isdisjoint(_QUESTION) and len(names - {""}) > 2,
    needs="`question`, `answer`, and either `wrong` or the options (`A`, `B`, ... or `choices`)",
    headerless=lambda cells: (
        _MMLU_COLUMNS if len(cells) == 6 and re.fullmatch("[A-Da-d]", cells[5].strip()) else None
    ),
)


@dataclass(frozen=True)
class QuestionRow:
    """A question as its source gives it."""

    row: Row
    group: str
    text: str
    right: str
    wrong: list[str]


@dataclass(frozen=True)
class _Choice:
    row: Row
    answer: str
    options: list[str]  # an empty one keeps its place


# One way to read answers: the text of the option that an answer names, if it names one.
_Reading = Callable[[_Choice], str | None]


def read_entries(path: Path, group: str, *, from_zero: bool = False) -> list[QuestionRow]:
    """`group` is for rows that name none. `from_zero` says that answers are known to count so."""
    rows = list(read_rows(path, _LAYOUT))
    choices = [_choice(row) for row in rows]
    undecided = [choice for choice in choices if choice.options]
    rights = iter(_right_options(undecided, from_zero))
    entries = []
    for choice in choices:
        row = choice.row
        right = next(rights) if choice.options else choice.answer
        wrong = [option for option in choice.options or _wrong(row) if option and option != right]
        entries.append(
            QuestionRow(row, row.text(*_GROUP) or group, row.text(*_QUESTION), right, wrong)
        )
    return entries


def _choice(row: Row) -> _Choice:
    answer, options = row.text(*_ANSWER, *_COUNTED_FROM), _options(row)
    if not answer and "label" in row.cells:
        raise row.error(
            "the column `label` leaves unclear what it marks. If it gives the right option, name "
            "it `answer`."
        )
    if not row.text(*_QUESTION):
        lacks = "a question"
    elif not answer:
        lacks = "an answer"
    elif sum(map(bool, options)) < 2 and (options or not any(_wrong(row))):
        lacks = "a wrong option"
    else:
        return _Choice(row, answer, options)
    filled = ", ".join(name for name, value in row.cells.items() if value is not None)
    raise row.error(f"lacks {lacks}. A row needs {_LAYOUT.needs}; this one has: {filled}")


def _options(row: Row) -> list[str]:
    for column in _LISTS:
        if row.get(column) is not None:
            return _listed(row, column)
    found = [match for name in row.cells if (match := _OPTION.fullmatch(name))]
    places = {ord(m[1]) - ord("a") if m[1] else int(m[2]) - 1: row.text(m[0]) for m in found}
    if not any(places.values()):
        return []
    # JSON rows may leave a key out, and the options after it must not move up.
    return [places.get(place, "") for place in range(min(0, *places), min(max(places), 99) + 1)]


def _wrong(row: Row) -> list[str]:
    return [
        text for name in sorted(row.cells) if _WRONG.fullmatch(name) for text in _listed(row, name)
    ]


def _listed(row: Row, column: str) -> list[str]:
    """A list, a table cell that spells one out, or a single wrong option."""
    value = row.get(column)
    if isinstance(value, str) and (column in _LISTS or re.match(r"""\s*\[\s*['"]""", value)):
        value = _parse_list(value)
        if not isinstance(value, list):
            raise row.error(f'`{column}` must be a list such as ["Paris", "Rome"]')
    return [row.as_text(item, column) for item in (value if isinstance(value, list) else [value])]


def _parse_list(cell: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    # pandas writes lists as Python does. Python would read numpy's ['a' 'b'] as one item.
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        return None if re.search(r"""['"]\s+['"]""", cell) else ast.literal_eval(cell.strip())
    return None


def _right_options(choices: Sequence[_Choice], from_zero: bool) -> list[str]:
    """Read every answer in one way, since "2" or "A" may be an option's text or its place."""
    if not choices:
        return []
    named = (start for name, start in _COUNTED_FROM.items() if name in choices[0].row.cells)
    start = 0 if from_zero else next(named, None)
    readings: dict[str, _Reading] = {"text": _by_text, "letters": _by_letter}
    counting = {f"numbers from {n}": _by_number(n) for n in (0, 1) if start in (None, n)}
    readings = readings | counting if start is None else counting
    results = {name: [read(c) for c in choices] for name, read in readings.items()}
    if start is None and not any(all(rights) for rights in results.values()):
        results["letters or text"] = [_by_letter_or_text(choice) for choice in choices]

    best = max(results, key=lambda name: sum(map(bool, results[name])))
    rivals = {name: rights for name, rights in results.items() if all(rights)}
    chosen = []
    for index, (choice, right) in enumerate(zip(choices, results[best], strict=True)):
        if not right:
            raise choice.row.error(
                f"the answer {choice.answer!r} names no single option of {choice.options}, "
                f"reading this file's answers as {best}"
            )
        if other := next((name for name in rivals if rivals[name][index] != right), None):
            raise choice.row.error(
                f"the answer {choice.answer!r} is {right!r} if answers are {best}, but "
                f"{rivals[other][index]!r} if they are {other}. For numbers, name the column "
                "`answer_from_0` or `answer_from_1`. Otherwise give the right option's text in "
                "`answer` and another in `wrong`, with no option columns."
            )
        chosen.append(right)
    return chosen


def _by_text(choice: _Choice) -> str | None:
    if choice.answer in choice.options:
        return choice.answer
    alike = {option for option in choice.options if plain(option) == plain(choice.answer)}
    return alike.pop() if len(alike) == 1 else None


def _by_letter(choice: _Choice) -> str | None:
    letter = re.fullmatch(r"\(?([a-z])[.)]?", choice.answer.lower())
    return _at(choice, ord(letter[1]) - ord("a")) if letter else None


def _by_letter_or_text(choice: _Choice) -> str | None:
    named = {_by_letter(choice), _by_text(choice)} - {None}
    return named.pop() if len(named) == 1 else None


def _by_number(start: int) -> _Reading:
    def read(choice: _Choice) -> str | None:
        number = re.fullmatch(r"(\d{1,2})(?:\.0)?", choice.answer)
        return _at(choice, int(number[1]) - start) if number else None

    return read


def _at(choice: _Choice, place: int) -> str | None:
    return choice.options[place] or None if 0 <= place < len(choice.options) else None
