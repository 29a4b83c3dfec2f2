"""Streams the rows of a user's CSV, JSON, JSON Lines or Parquet file, each with its line."""

import csv
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from checkengine_probes.system.errors import CheckEngineError

MAX_ROW_CHARACTERS = 16_000_000
_LINES_BEFORE_HEADER = 50
_SEPARATORS = ",;\t|"
_BETWEEN_OBJECTS = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True)
class Row:
    """Columns are named in lower-case letters and digits alone. Empty cells hold None."""

    path: Path
    line: int  # where it starts; in Parquet, its number from 1
    cells: dict[str, Any]

    def error(self, problem: str) -> CheckEngineError:
        return error_at(self.path, self.line, problem)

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


def error_at(path: Path, line: int, problem: str) -> CheckEngineError:
    unit = "row" if path.suffix.lower() == ".parquet" else "line"
    return CheckEngineError(f"{path}, {unit} {line}: {problem}")


def column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def read_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """Every row that is not empty. The suffix picks the format, and any other means JSON."""
    if not path.exists() or path.is_dir():
        raise CheckEngineError(f"There is no file at {path}.")
    empty = True
    for line, pairs in _records(path, layout):
        cells: dict[str, Any] = {}
        for name, value in pairs:
            blank = value != value or (isinstance(value, str) and not value.strip())  # NaN too
            kept = None if blank else value
            if (key := column_name(name)) and cells.setdefault(key, kept) != kept:
                raise error_at(path, line, f"two columns are named `{key}`. Rename one.")
        if any(value is not None for value in cells.values()):
            empty = False
            yield Row(path, line, cells)
    if empty:
        raise CheckEngineError(f"{path} has no rows.")


_Records = Iterator[tuple[int, Iterable[tuple[str, Any]]]]


def _records(path: Path, layout: Layout) -> _Records:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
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
            if filled and list(map(column_name, cells[:filled])) != header:
                if not filled <= len(header) <= len(cells) <= padded:
                    raise error_at(
                        path,
                        line,
                        f"has {len(cells)} cells for {len(header)} columns. Give every column a "
                        f"cell, and put quotes around text that holds {separator!r}.",
                    )
                yield line, zip(header, cells, strict=False)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise error_at(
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
                    return skipped, separator, names
                lone = lone or (skipped, separator, names)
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


def _json(path: Path, file: TextIO) -> _Records:
    """Objects one after another, bare or in one array. `json.load` would hold the whole file."""
    decoder, text, at, line = json.JSONDecoder(), "", 0, 1
    started = in_array = False
    while True:
        gap = _BETWEEN_OBJECTS.match(text, at)
        assert gap
        line, at = line + gap[0].count("\n"), gap.end()
        if at == len(text):
            if not (text := file.read(65536)):
                break
            at = 0
        elif text[at] == "{":
            try:
                record, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                size = len(text) - at
                if size < MAX_ROW_CHARACTERS and (more := file.read(max(size, 65536))):
                    text, at = text[at:] + more, 0
                    continue
                cause = error.msg if isinstance(error, json.JSONDecodeError) else error
                limit = f"is over {MAX_ROW_CHARACTERS:,} characters long, or "
                problem = f"{limit if size >= MAX_ROW_CHARACTERS else ''}is not valid JSON"
                raise error_at(path, line, f"the row {problem} ({cause})") from error
            yield line, record.items()
            line, at, started = line + text.count("\n", at, end), end, True
        elif text[at] == ("]" if in_array else "" if started else "["):
            in_array, started, at = not in_array, True, at + 1
        else:
            found = text[at : at + 40].partition("\n")[0]
            raise error_at(
                path,
                line,
                f"expected a JSON object and found {found!r}. Remove it, or if the file is a "
                "table, name it .csv or .tsv.",
            )
    if in_array:
        raise error_at(path, line, "the JSON array is never closed, so the file may be cut short")
