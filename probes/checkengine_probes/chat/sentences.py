"""Finds where sentences begin, from the tokens so far, so that streaming changes nothing."""

import re
from collections.abc import Iterable

MIN_TOKENS = 4  # "1." or "Sure!" joins the sentence after it
MAX_TOKENS = 64  # text without punctuation is still read, and released, this often

_ENDED = re.compile(r"""([.!?…]["'”’)\]*_]*\s|[\n。！？])\s*\Z""")


class Sentences:
    def __init__(self) -> None:
        self._tail = ""
        self._num_tokens = 0
        self._mid_character = False

    def would_open(self, text: str) -> bool:
        """Whether the next token, with this text, begins a sentence other than the first."""
        # White space stays with the sentence before it: alone it claims nothing to score.
        if self._num_tokens < MIN_TOKENS or self._mid_character or text.isspace():
            return False
        before = self._tail + " " if text[:1].isspace() else self._tail
        return self._num_tokens >= MAX_TOKENS or bool(_ENDED.search(before))

    def opens(self, text: str) -> bool:
        """Take the next token, and say whether it began a sentence."""
        opens = self.would_open(text)
        self._num_tokens = 1 if opens else self._num_tokens + 1
        self._tail = text if opens else (self._tail + text)[-16:]
        self._mid_character = not text
        return opens


def sentence_openings(texts: Iterable[str]) -> list[bool]:
    return list(map(Sentences().opens, texts))
