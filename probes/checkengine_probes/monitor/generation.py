"""Turns an engine's steps into the pieces of a reply, with or without a probe."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace

from checkengine_probes.chat.render import Chat, Prompt
from checkengine_probes.chat.splitter import Part, Piece
from checkengine_probes.engines.base import Engine, Sampling, token_limit
from checkengine_probes.model.residuals import Rows
from checkengine_probes.system.errors import ContextOverflow


def check_length(engine: Engine, num_tokens: int, max_tokens: int = 0) -> None:
    """Refuse what does not fit, since nothing is ever truncated."""
    limit = token_limit(engine.context_length)
    if num_tokens + min(max_tokens, 1) > limit:
        raise ContextOverflow("messages", limit, num_tokens, max_tokens)
    if num_tokens + max_tokens > limit:
        raise ContextOverflow("max_tokens", limit, num_tokens, max_tokens)


class Generation:
    """One reply in the making. Iterate over `stream()` once, or `await run()`.

    With `divert`, each token's projections go there, and the pieces hold none.
    """

    def __init__(
        self,
        engine: Engine,
        chat: Chat,
        prompt: Prompt,
        sampling: Sampling,
        stop: Sequence[str] = (),
        divert: Callable[[Rows], object] | None = None,
        tenant: str = "",
    ) -> None:
        check_length(engine, len(prompt.ids), sampling.max_tokens)
        self.pieces: list[Piece] = []
        self._engine = engine
        self._divert = divert
        self._tenant = tenant
        self._prompt = prompt
        self._sampling = replace(sampling, stop_ids=sampling.stop_ids | chat.stop_ids)
        self._splitter = chat.splitter(prompt, stop)

    async def stream(self) -> AsyncGenerator[Piece]:
        splitter = self._splitter
        steps = self._engine.generate(self._prompt.ids, self._sampling, self._tenant)
        async with aclosing(steps):
            async for token, projections in steps:
                if self._divert and projections is not None:
                    self._divert(projections)
                for piece in splitter.push(token, None if self._divert else projections):
                    self.pieces.append(piece)
                    yield piece
                if splitter.stopped:
                    break
        for piece in splitter.flush():
            self.pieces.append(piece)
            yield piece

    async def run(self) -> Generation:
        async for _ in self.stream():
            pass
        return self

    @property
    def ids(self) -> list[int]:
        return self._splitter.ids

    @property
    def in_reasoning(self) -> bool:
        return self._splitter.part == "reasoning"

    @property
    def cut_off(self) -> bool:
        return len(self.ids) == self._sampling.max_tokens and not self._splitter.stopped


def text_of(pieces: Sequence[Piece], part: Part) -> str:
    return "".join(piece.text for piece in pieces if piece.part == part)
