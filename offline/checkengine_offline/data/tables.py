"""Streams the rows of a user's CSV, JSON, JSON Lines or Parquet file, each with its line."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from checkengine_offline.data.json_objects import MAX_ROW_CHARACTERS, BrokenJson, json_objects
from checkengine_probes.system.errors import CheckEngineError

_LINES_BEFORE_HEADER = 50
_SEPARATORS = ",;\t|"


class RowError(CheckEngineError):
    def __init__(self, path: Path, line: int, problem: str, unit: str = "line") -> None:
        super().__init__(f"{path}, {unit} {line}: {problem}")
        self.problem = problem


@dataclass(frozen=True)
class Row:
    """Columns are named in lower-case letters and digits alone. Empty cells hold None."""

    path: Path
    line: int  # where it starts or, in a file without lines, its number from 1
    cells: dict[str, Any]
    unit: str = "line"  # what `line` counts
    names: Mapping[str, str] = field(default_factory=dict)  # the columns as the file spells them
    problem: str | None = None  # why its cells could not be read

    def error(self, problem: str) -> RowError:
        return RowError(self.path, self.line, problem, self.unit)

    def get(self, *columns: str) -> Any:
        """The value in the first of the columns that has one."""
        return next((self.cells[c] for c in columns if self.cells.get(c) is not None), None)

    def text(self, *columns: str) -> str:
        return self.as_text(self.get(*columns), columns[0])

    def as_text(self, value: object, what: str) -> str:
        """A value as trimmed text, so that JSON's 4 and a spreadsheet's 4 are alike."""
        if isinstance(value, list | dict):
            raise self.error(f"`{what}` must be text, not a list or an object")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return "" if value is None else unicodedata.normalize("NFC", str(value)).strip()


@dataclass(frozen=True)
class Layout:
    """How to tell where the table starts in a CSV file."""

    is_header: Callable[[set[str]], bool]
    needs: str  # the columns, in words
    # The column names of a file with no header, if these cells can be its first row.
    headerless: Callable[[list[str]], Sequence[str] | None] = lambda cells: None


def column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def read_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """Every row that is not empty. The first damaged one raises."""
    for row in read_rows_and_damage(path, layout):
        if row.problem:
            raise row.error(row.problem)
        yield row


def read_rows_and_damage(path: Path, layout: Layout) -> Iterator[Row]:
    """The same, but a damaged row has a `problem`, wherever the next one can still be found."""
    if not path.exists() or path.is_dir():
        raise CheckEngineError(f"There is no file at {path}.")
    empty = True
    for line, record in _records(path, layout):
        row = _row(path, line, record)
        if row.problem or any(value is not None for value in row.cells.values()):
            empty = False
            yield row
    if empty:
        raise CheckEngineError(f"{path} has no rows.")


_Record = Iterable[tuple[str, Any]] | str  # its columns and values, or what is wrong with it
_Records = Iterator[tuple[int, _Record]]


def _row(path: Path, line: int, record: _Record) -> Row:
    unit = "row" if is_parquet(path) else "line"
    if isinstance(record, str):
        return Row(path, line, {}, unit, problem=record)
    cells: dict[str, Any] = {}
    names = {}
    for name, value in record:
        blank = value != value or (isinstance(value, str) and not value.strip())  # NaN too
        kept = None if blank else value
        if (key := column_name(name)) and cells.setdefault(key, kept) != kept:
            return _row(path, line, f"two columns are named `{key}`. Rename one.")
        names[key] = name
    return Row(path, line, cells, unit, names)


def _records(path: Path, layout: Layout) -> _Records:
    """The suffix picks the format, and any other means JSON."""
    suffix = path.suffix.lower()
    if is_parquet(path):
        yield from _parquet(path)
        return
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise CheckEngineError(f"{path} is a workbook. Save the sheet as CSV UTF-8.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from _csv(path, file, layout) if suffix in (".csv", ".tsv") else _json(path, file)
    except UnicodeDecodeError as error:
        raise CheckEngineError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8)."
        ) from error


def _json(path: Path, file: TextIO) -> _Records:
    try:
        for line, record in json_objects(file):
            yield line, record if isinstance(record, str) else record.items()
    except BrokenJson as broken:
        raise RowError(path, broken.line, broken.problem) from broken


def _parquet(path: Path) -> _Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
            records = (record for batch in file.iter_batches(256) for record in batch.to_pylist())
            yield from ((number, record.items()) for number, record in enumerate(records, 1))
    except pyarrow.ArrowException as error:
        raise CheckEngineError(f"{path} cannot be read as Parquet: {error}") from error


def _csv(path: Path, file: TextIO, layout: Layout) -> _Records:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    head = list(islice(file, _LINES_BEFORE_HEADER))
    if not "".join(head).strip():
        return
    skipped, separator, header = _find_start(path, head, layout)
    names = list(map(column_name, header))
    # Padding is allowed only as far as the first row's, since a stray separator looks the same.
    padded = len(_first_cells(head[skipped:], separator))
    reader = csv.reader(
        chain(head[skipped:], file), delimiter=separator, skipinitialspace=True, strict=True
    )
    line = skipped + 1
    try:
        for cells in reader:
            filled = len(_trim(cells))
            # The header recurs in files that were joined end to end.
            if filled and list(map(column_name, cells[:filled])) != names:
                if filled <= len(header) <= len(cells) <= padded:
                    yield line, zip(header, cells, strict=False)
                else:
                    problem = (
                        f"has {len(cells)} cells for {len(header)} columns. Give every column a "
                        f"cell, and put quotes around text that holds {separator!r}."
                    )
                    yield line, problem
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise RowError(
            path, line, f'its quotes do not pair up ({error}). Write a quote inside text as "".'
        ) from error


def _find_start(path: Path, head: list[str], layout: Layout) -> tuple[int, str, list[str]]:
    """The number of lines above the table, its separator and its column names."""
    lone = None  # one cell may be a title that reads like a column, so a header next to it wins
    for skipped in range(len(head)):
        for separator in _SEPARATORS:
            cells = _trim(_first_cells(head[skipped:], separator))
            names = list(map(column_name, cells))
            if layout.is_header(set(names)):
                if len(names) > 1:
                    return skipped, separator, cells
                lone = lone or (skipped, separator, cells)
            # Without a header, anything wider than a title above this row may be a broken row.
            if (implied := layout.headerless(cells)) and all(
                len(_trim(_first_cells([title], separator))) <= 2 and title.count('"') % 2 == 0
                for title in head[:skipped]
            ):
                return skipped, separator, list(implied)
        if lone and skipped > lone[0] and column_name(head[skipped]):
            break
    if lone:
        return lone
    first = next(line for line in head if line.strip()).strip()
    raise CheckEngineError(
        f"{path} has no header row with {layout.needs}. It starts with {first[:100]!r}."
    )


def _first_cells(lines: list[str], separator: str) -> list[str]:
    return next(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _trim(cells: list[str]) -> list[str]:
    return cells[: max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)]
