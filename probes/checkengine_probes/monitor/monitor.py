"""The monitor: a model whose every reply comes with a verdict."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from checkengine_probes.chat.render import Chat, Message, Prompt, Tool
from checkengine_probes.engines.base import Engine, Sampling, token_limit
from checkengine_probes.engines.presets import recommended_sampling
from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.monitor.generation import (
    Generation,
    check_length,
)
from checkengine_probes.monitor.writer import Delta, Reply, ReplyWriter
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.verdict import Verdict


@dataclass(frozen=True)
class Monitor:
    checkpoint: Checkpoint
    chat: Chat
    engine: Engine
    bundle: Bundle

    def sampling(self, prompt: Prompt, **settings: Any) -> Sampling:
        """Fill in what is omitted or None: recommended values, and the rest of the context."""
        room = max(1, token_limit(self.engine.context_length) - len(prompt.ids))
        given = {name: value for name, value in settings.items() if value is not None}
        return replace(Sampling(room), **recommended_sampling(self.checkpoint) | given)

    def stream(
        self,
        prompt: Prompt,
        sampling: Sampling,
        stop: Sequence[str] = (),
        *,
        stop_on_flag: bool = False,
    ) -> AsyncGenerator[Delta | Reply, None]:
        """Deltas, then the `Reply`. A bad request raises here, and closing aborts generation.

        With `stop_on_flag`, generation ends at the first flagged sentence, or once the tap has
        failed, as `content_filter`. Withholding text is the caller's job.
        """
        generation = Generation(self.engine, self.chat, prompt, sampling, stop)
        return self._watch(generation, prompt, stop_on_flag)

    async def generate(self, prompt: Prompt, sampling: Sampling, stop: Sequence[str] = ()) -> Reply:
        *_, reply = [event async for event in self.stream(prompt, sampling, stop)]
        assert isinstance(reply, Reply)
        return reply

    async def score(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None
    ) -> Verdict:
        """The verdict that the last message would have had if the model had generated it."""
        prompt, pieces = await asyncio.to_thread(self.chat.render_transcript, messages, tools)
        ids = [*prompt.ids, *(piece.token for piece in pieces)]
        check_length(self.engine, len(ids))
        if pieces:
            rows = await self.engine.project(ids, len(prompt.ids))
            pieces = [replace(p, projections=row) for p, row in zip(pieces, rows, strict=True)]
        writer = ReplyWriter(self.bundle)
        for piece in pieces:
            writer.write(piece)
        writer.flush()
        return writer.verdict()

    async def _watch(
        self, generation: Generation, prompt: Prompt, stop_on_flag: bool
    ) -> AsyncGenerator[Delta | Reply, None]:
        writer = ReplyWriter(self.bundle, stop_on_flag=stop_on_flag)
        async with aclosing(generation.stream()) as pieces:
            async for piece in pieces:
                for delta in writer.write(piece):
                    yield delta
                if writer.filtered:
                    break
        for delta in writer.flush():
            yield delta
        yield writer.reply(
            len(prompt.ids),
            len(generation.ids),
            cut_off=generation.cut_off,
            in_reasoning=generation.in_reasoning,
        )
