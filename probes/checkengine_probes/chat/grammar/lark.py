"""Writes llguidance's dialect of Lark, in which a terminal is a regular expression.

The lexer never backtracks, so free text and the tag that ends it must be one terminal. A tag that
is a token of its own is matched by id, since no text matches it.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]{0,4}/"  # bounded, as a model that is denied its own words may pad forever
_SEPARATORS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MAX_CHARACTERS = 2_000_000
_NAME = re.compile(r"\b(?:rule|TERMINAL)_\d+\b")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    """Collects definitions. Its methods return expressions, for use in rules."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        self._names: dict[str, str] = {}
        self._definitions: dict[str, str] = {}
        self._size = 0

    def grammar(self, start: str) -> str:
        """A whole grammar, with only the definitions that `start` leads to."""
        lines, due = {"start": start}, _NAME.findall(start)
        while due:
            if (name := due.pop()) not in lines and name in self._definitions:
                lines[name] = self._definitions[name]
                due += _NAME.findall(lines[name])
        return "".join(f"{name}: {expression}\n" for name, expression in lines.items())

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def json(self, schema: Mapping[str, Any]) -> str:
        """Our options replace any in the schema, which could have keywords ignored."""
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': _SEPARATORS})}")

    def text_without(self, *tags: str) -> str:
        """A terminal for any text in which none of the tags is spelled out."""
        barred = (f"~({ANY_TEXT} {quoted(tag)} {ANY_TEXT})" for tag in tags)
        return self._define("TERMINAL", " & ".join([ANY_TEXT, *barred]))

    def ended_by(self, terminal: str, ending: str) -> str:
        """What `terminal` matches, and then the literal `ending`."""
        head, rest = self._split(ending)
        joined = f"({terminal}) {quoted(head)}" if head else terminal
        return f"{self._define('TERMINAL', joined)} {rest}"

    def literal(self, text: str) -> str:
        head, rest = self._split(text)
        return f"{quoted(head)} {rest}" if head else rest

    def _split(self, text: str) -> tuple[str, str]:
        """The characters before the first marker, and an expression for all the rest."""
        markers = [marker for marker in self._marker_ids if marker in text]
        if not markers:
            return text, ""
        first = min(markers, key=lambda marker: (text.index(marker), -len(marker)))
        head, _, tail = text.partition(first)
        return head, f"<[{self._marker_ids[first]}]> {self.literal(tail)}"

    def _define(self, kind: str, expression: str) -> str:
        if expression not in self._names:
            self._size += len(expression)
            if self._size > _MAX_CHARACTERS:
                raise ValueError("its grammar is too large")
            name = self._names[expression] = f"{kind}_{len(self._names)}"
            self._definitions[name] = expression
        return self._names[expression]
