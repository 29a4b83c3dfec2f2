"""Holds a reply to its grammar, with llguidance."""

import threading

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.system.errors import BadRequest


class Matcher:
    """One reply's place in its grammar."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        self._check()

    def allowed(self, vocab_size: int) -> torch.Tensor:
        """The ids that may come next."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        bits = np.unpackbits(mask, count=vocab_size, bitorder="little")
        return torch.from_numpy(np.flatnonzero(bits))

    def accept(self, token: int) -> None:
        """Raises `BadRequest` if the grammar has passed llguidance's limits on a step's work."""
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise BadRequest("response_format", f"the schema cannot be enforced: {cause}")


class Grammars:
    """Compiles grammars for one model. It indexes the vocabulary when the first one comes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: str) -> Matcher:
        """It may take a second, and lets other threads run."""
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = llguidance.hf.from_tokenizer(self._checkpoint.load_tokenizer())
        return Matcher(self._tokenizer, grammar)
