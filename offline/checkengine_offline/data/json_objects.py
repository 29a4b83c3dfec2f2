"""Streams the objects of a JSON file, bare or in one array. `json.load` would hold them all."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

MAX_ROW_CHARACTERS = 16_000_000
_CHUNK = 65536
_BETWEEN_OBJECTS = re.compile(r"[\s,\ufeff]*")
_SPREAD_OVER_LINES = re.compile(r"\{\s*\n")
_INSPECT_LOG = re.compile(r'\{\s*"version":\s*\d+,\s*"status":')  # one object holds every row


class BrokenJson(Exception):
    """Damage after which there is no telling where the next row starts."""

    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


def json_objects(file: TextIO) -> Iterator[tuple[int, dict[str, Any] | str]]:
    """Each object with its line. A damaged line of JSON Lines gives what is wrong with it."""
    cursor = _Cursor(file)
    started = in_array = False
    while character := cursor.next_character():
        line = cursor.line
        if (character == "]" and in_array) or (character == "[" and not started):
            in_array, started = not in_array, True
            cursor.advance(cursor.at + 1)
            continue
        if character == "{":
            record = cursor.take_object()
            is_one_line = not _SPREAD_OVER_LINES.match(cursor.text, cursor.at)
        else:
            found = cursor.text[cursor.at : cursor.at + 40].partition("\n")[0]
            record = (
                f"expected a JSON object and found {found!r}. Remove it, or if the file is a "
                "table, name it .csv or .tsv."
            )
            is_one_line = started
        if isinstance(record, str):
            if in_array or not is_one_line:
                raise BrokenJson(line, record)
            cursor.skip_line()
        started = True
        yield line, record
    if in_array:
        raise BrokenJson(
            cursor.line, "the JSON array is never closed, so the file may be cut short"
        )


class _Cursor:
    """A place in a file, of which only the stretch around it is in memory."""

    def __init__(self, file: TextIO) -> None:
        self.text, self.at, self.line = "", 0, 1
        self._file = file

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def next_character(self) -> str:
        """Move past what parts objects, and give what stands there: nothing at the end."""
        while True:
            gap = _BETWEEN_OBJECTS.match(self.text, self.at)
            assert gap
            self.advance(gap.end())
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def take_object(self) -> dict[str, Any] | str:
        """Move past the object that starts here, or stay and say why there is none."""
        while True:
            try:
                record, end = json.JSONDecoder().raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # No value spans lines, so only an error on the last line can be for want of text.
                if self.text.find("\n", error.pos + 1) < 0:
                    is_long = len(self.text) - self.at >= MAX_ROW_CHARACTERS
                    if is_long and not _INSPECT_LOG.match(self.text, self.at):
                        return f"the row is over {MAX_ROW_CHARACTERS:,} characters long"
                    if self._read_more():
                        continue
                return f"the row is not valid JSON ({error.msg})"
            except (ValueError, RecursionError) as error:
                return f"the row is not valid JSON ({error})"
            self.advance(end)
            return dict(record)

    def skip_line(self) -> None:
        while (end := self.text.find("\n", self.at)) < 0:
            self.advance(len(self.text))
            if not self._read_more():
                return
        self.advance(end)

    def _read_more(self) -> bool:
        """Double what lies ahead, so that a long object is parsed only a few times."""
        more = self._file.read(max(len(self.text) - self.at, _CHUNK))
        self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
