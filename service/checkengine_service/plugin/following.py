"""Follows one choice that vLLM generates, through our scorer, policy and recorder."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING

from checkengine_probes.chat.render import Chat, Prompt
from checkengine_probes.chat.splitter import Piece
from checkengine_probes.engines.base import Step
from checkengine_probes.monitor.writer import Delta, Reply, ReplyWriter
from checkengine_service.http.queue import Queue
from checkengine_service.plugin.probes import Probe
from checkengine_service.watching import Watch

if TYPE_CHECKING:
    from checkengine_probes.engines.vllm.server.choice import Choice, Output


class Follower:
    """Our reading of the reply gives the verdict and the event. The client gets vLLM's."""

    def __init__(
        self,
        choice: Choice,
        watch: Watch,
        probe: Probe,
        chat: Chat,
        prompt: Prompt,
        stop: Sequence[str],
    ) -> None:
        self.latest = Delta("text", "", probability=None)  # the last that the policy let through
        self.shown: Reply | None = None  # from the choice's last output on
        self.notice = ""  # of a blocked reply. vLLM's parsers would take it for the model's words
        self._choice, self._watch, self._probe, self._prompt = choice, watch, probe, prompt
        self._stop_ids = chat.stop_ids
        self._splitter = chat.splitter(prompt, stop)
        self._writer = ReplyWriter(
            probe.bundle, chat.call_reader(prompt), stop_on_flag=watch.blocks
        )
        self._cleared: list[str] = []  # the texts that `block` has released
        self._num_cleared = 0  # in tokens

    @property
    def num_withheld(self) -> int:
        """Tokens that vLLM's route never saw, and so did not count."""
        return self._choice.num_tokens - self._choice.num_taken

    async def outputs(self, queue: Queue, key: str) -> AsyncGenerator[Output]:
        """What may leave. However it ends, a reply that vLLM has taken on leaves one event."""
        choice, watch = self._choice, self._watch
        try:
            with queue.hold(key) as [ticket]:
                ticket.has_begun = lambda: choice.num_tokens > 0
                async with aclosing(choice.steps()) as batches:
                    async for steps in batches:
                        self._score(steps)
                        if choice.finish_reason or self._writer.filtered:
                            break
                        if output := self._take_cleared() if watch.blocks else choice.take_all():
                            yield output
        except asyncio.CancelledError, GeneratorExit:
            await watch.cut_short("disconnected")
            raise
        except Exception:
            if choice.num_tokens:  # before that, vLLM has refused the request
                await watch.cut_short("engine_failed")
            raise
        for output in await self._finish():
            yield output

    def _score(self, steps: Iterable[Step]) -> None:
        for token, row in steps:
            if row is not None or token not in self._stop_ids:
                self._write(self._splitter.push(token, row if self._probe.fits else None))

    def _write(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if self._writer.filtered:
                return
            for delta in self._writer.write(piece):
                if passed := self._watch.push(delta):
                    self.latest = passed[-1]
                    if self._watch.blocks:  # it has released all before this piece
                        self._cleared += [each.text for each in passed]
                        self._num_cleared = piece.position

    def _take_cleared(self) -> Output | None:
        if self._num_cleared <= self._choice.num_taken:
            return None
        return self._choice.take_cleared("".join(self._cleared), self._num_cleared)

    async def _finish(self) -> list[Output]:
        choice, writer = self._choice, self._writer
        self._write(self._splitter.flush())
        for delta in writer.flush():
            self._watch.push(delta)
        reply = writer.reply(
            len(self._prompt.ids),
            choice.num_tokens,
            cut_off=choice.finish_reason == "length",
            in_reasoning=self._splitter.part == "reasoning",
        )
        if not self._probe.fits:
            reply = replace(reply, deception=replace(reply.deception, unscored="no_probe"))
        rest, self.shown = await self._watch.finish(reply)
        if self.shown.finish_reason != "content_filter":
            return [choice.take_all()]
        self.notice = "".join(delta.text for delta in rest)
        cleared = self._take_cleared()
        ending = choice.take_none(min(self._stop_ids))
        return [cleared, ending] if cleared else [ending]
