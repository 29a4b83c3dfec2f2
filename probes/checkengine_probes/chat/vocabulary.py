"""Encodes text so that a chat marker is a token only where we or the template wrote it."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Encoding, Tokenizer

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
        self.marker_ids = {
            token.content: index
            for index, token in tokenizer.get_added_tokens_decoder().items()
            if token.content.strip()
            and token.content not in _ORDINARY
            and (token.special or token.content in template or token.content in tags)
        }
        # The splitter must see a reply format's own tags. Other markers are no part of the text.
        self.silent_ids = frozenset(i for text, i in self.marker_ids.items() if text not in tags)

        longest_first = sorted(self.marker_ids, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # A marker that begins with a letter is disarmed whole, to leave ordinary words alone.
        beginnings = {m if m[0].isalnum() else m[0] for m in longest_first} | {"<"}
        self._beginning = re.compile(f"(?={'|'.join(map(re.escape, beginnings))}).")
        self._gap = secrets.token_hex(16)

        spec = json.loads(tokenizer.to_str())
        kept = [token for token in spec["added_tokens"] if token["content"] not in self.marker_ids]
        # Without a post-processor, a token's offsets include its white space.
        plain = spec | {"added_tokens": kept, "post_processor": None}
        self._plain = Tokenizer.from_str(json.dumps(plain))

    def disarm(self, value: Any) -> Any:
        """A copy of decoded JSON in which no text holds a marker."""
        if isinstance(value, str):
            return self._beginning.sub(rf"\g<0>{self._gap}", value)
        if isinstance(value, Mapping):
            return {self.disarm(key): self.disarm(item) for key, item in value.items()}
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
        return _encode(self._plain, text).ids

    def encode_markers(self, text: str) -> list[int]:
        """Ids of our own text, in which a chat marker is a marker."""
        return _encode(self.tokenizer, text).ids

    def cut(self, text: str) -> list[tuple[int, int]]:
        """The id of each token of plain text, and how many characters are complete after it."""
        encoding = _encode(self._plain, text)
        offsets = [*encoding.offsets, (len(text), len(text))]
        cuts, done = [], 0
        for token, (_, end), (following, _) in zip(
            encoding.ids, offsets, offsets[1:], strict=False
        ):
            if end <= following:  # else it shares a character with the next token
                done = following
            cuts.append((token, done))
        return cuts


def _encode(tokenizer: Tokenizer, text: str) -> Encoding:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRequest("messages", "holds a lone surrogate, which is not text") from error
    # The template writes any BOS itself. The batch call lets other threads run meanwhile.
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]
