"""Encodes text so that a chat marker is a token only where we or the template wrote it."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import cache
from itertools import chain, pairwise
from typing import Any, Self

from tokenizers import Tokenizer

from checkengine_probes.chat.formats import ReplyFormat
from checkengine_probes.system.errors import BadRequest

# SmolLM3's template names these tokens, but in a reply they are HTML that the reader needs.
_ORDINARY = {"<code>", "</code>"}


class Vocabulary:
    """A tokenizer, and which of its tokens are chat markers.

    Users' text goes through the template *disarmed*: a secret gap follows each character that
    could begin a marker. Then none is left in it, whatever the template cuts out or joins.
    """

    def __init__(self, tokenizer: Tokenizer, template: str, reply_format: ReplyFormat) -> None:
        self.tokenizer = tokenizer
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tags = reply_format.tags
        added = tokenizer.get_added_tokens_decoder()
        self.marker_ids = {
            token.content: index
            for index, token in added.items()
            if token.content.strip()
            and token.content not in _ORDINARY
            and (token.special or token.content in template or token.content in tags)
        }
        # The splitter must see a reply format's own tags. Other markers are no part of the text.
        self.silent_ids = frozenset(i for text, i in self.marker_ids.items() if text not in tags)

        longest_first = sorted(self.marker_ids, key=len, reverse=True)
        self._marker = re.compile(f"({_any_of(longest_first)})")
        # A marker that begins with a letter is disarmed whole, to leave ordinary words alone.
        beginnings = {
            f"{m[0]}(?={re.escape(m[1:])})" if m[0].isalnum() else re.escape(m[0])
            for m in [*longest_first, "<"]
        }
        self._beginning = re.compile("|".join(beginnings))
        self._gap = secrets.token_hex(16)
        # Text may be cut before these markers, and its parts encoded apart, with the same result.
        normalises = tokenizer.normalizer is not None
        seams = (
            token.content
            for token in added.values()
            if token.content in self.marker_ids
            and not (token.lstrip or token.single_word or (token.normalized and normalises))
        )
        self._seam = re.compile(f"(?={_any_of(seams)})")
        self._remembered: Callable[[str], list[int]] | None = None

        spec = json.loads(tokenizer.to_str())
        kept = [token for token in spec["added_tokens"] if token["content"] not in self.marker_ids]
        # Without a post-processor, a token's offsets include its white space.
        plain = spec | {"added_tokens": kept, "post_processor": None}
        self._plain = Tokenizer.from_str(json.dumps(plain))
        # It numbers the added tokens that are left afresh, so some would take a marker's id.
        self._renumbered = {self._plain.token_to_id(t["content"]): t["id"] for t in kept}

    def remembering(self) -> Self:
        """A copy that encodes each turn once, however many renderings hold it."""
        twin = copy(self)
        twin._remembered = cache(self.encode_markers)
        return twin

    def disarm(self, value: Any) -> Any:
        """A copy of decoded JSON in which no text holds a marker."""
        if isinstance(value, str):
            return self._beginning.sub(rf"\g<0>{self._gap}", value)
        if isinstance(value, Mapping):
            return {self._disarm_key(key): self.disarm(item) for key, item in value.items()}
        if isinstance(value, Sequence):
            return [self.disarm(item) for item in value]
        return value

    def restore(self, text: str) -> str:
        """Disarmed text as it was."""
        return text.replace(self._gap, "")

    def split(self, text: str) -> list[tuple[str, int | None]]:
        """Partly disarmed text as its markers, each with its id, and the plain text between."""
        return [
            (chunk, self.marker_ids[chunk]) if index % 2 else (self.restore(chunk), None)
            for index, chunk in enumerate(self._marker.split(text))
        ]

    def encode_rendered(self, text: str) -> list[int]:
        """Ids of partly disarmed text: transformers' own, unless a user has typed a marker."""
        chunks = self.split(text)
        whole = self.restore(text)
        if len(self._marker.findall(whole)) == len(chunks) // 2:
            return self.encode_markers(whole)
        ids: list[int] = []
        for chunk, marker in chunks:
            ids += self.encode(chunk) if marker is None else [marker]
        return ids

    def encode(self, text: str) -> list[int]:
        """Ids of plain text, in which a chat marker is only characters."""
        return self._true_ids(_encode(self._plain, text))

    def encode_markers(self, text: str) -> list[int]:
        """Ids of our own text, in which a chat marker is a marker."""
        if self._remembered:
            return list(chain.from_iterable(map(self._remembered, self._seam.split(text))))
        return _encode(self.tokenizer, text)

    def cut(self, text: str) -> list[tuple[int, int]]:
        """The id of each token of plain text, and how many characters are complete after it."""
        [encoding] = self._plain.encode_batch([_checked(text)], add_special_tokens=False)
        ends, done = [], 0
        for (_, end), (following, _) in pairwise([*encoding.offsets, (len(text), len(text))]):
            if end <= following:  # else it shares a character with the next token
                done = following
            ends.append(done)
        return list(zip(self._true_ids(encoding.ids), ends, strict=True))

    def _disarm_key(self, key: object) -> str:
        """Qwen3-Coder's template makes tags of a schema's keys, by putting them in brackets."""
        text = str(key)
        return text if text.isidentifier() else self._gap + str(self.disarm(text))

    def _true_ids(self, plain_ids: Iterable[int]) -> list[int]:
        return [self._renumbered.get(token, token) for token in plain_ids]


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    # The template writes any BOS itself. The batch call lets other threads run meanwhile.
    return list(tokenizer.encode_batch_fast([_checked(text)], add_special_tokens=False)[0].ids)


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRequest("messages", "holds a lone surrogate, which is not text") from error
    return text


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
