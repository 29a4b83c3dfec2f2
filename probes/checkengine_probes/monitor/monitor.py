"""The monitor: a model whose every reply comes with a verdict."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from checkengine_probes.chat.render import Chat, Message, Prompt, Tool
from checkengine_probes.chat.thinking import Options
from checkengine_probes.engines.base import Engine, Sampling, token_limit
from checkengine_probes.engines.presets import recommended_sampling
from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.monitor.generation import Generation
from checkengine_probes.monitor.turns import Rendered, read_turns, render_turn, verdict_of_turn
from checkengine_probes.monitor.writer import Delta, Reply, ReplyWriter
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.verdict import Verdict
from checkengine_probes.system.errors import BadRequest


@dataclass(frozen=True)
class Monitor:
    checkpoint: Checkpoint
    chat: Chat
    engine: Engine
    bundle: Bundle

    def sampling(self, prompt: Prompt, **settings: Any) -> Sampling:
        """Fill in what is omitted or None: the rest of the context, and the sampling at which
        the threshold was set."""
        room = max(1, token_limit(self.engine.context_length) - len(prompt.ids))
        given = {name: value for name, value in settings.items() if value is not None}
        usual = self.bundle.manifest.sampling or recommended_sampling(self.checkpoint)
        return replace(Sampling(room), **usual | given)

    def stream(
        self,
        prompt: Prompt,
        sampling: Sampling,
        stop: Sequence[str] = (),
        *,
        stop_on_flag: bool = False,
        tenant: str = "",
    ) -> AsyncGenerator[Delta | Reply]:
        """Deltas, then the `Reply`. A bad request raises here, and closing aborts generation.

        With `stop_on_flag`, generation ends at the first flagged sentence, or once the tap has
        failed, as `content_filter`. Withholding text is the caller's job.
        """
        generation = Generation(self.engine, self.chat, prompt, sampling, stop, tenant=tenant)
        return self._watch(generation, prompt, stop_on_flag)

    async def generate(self, prompt: Prompt, sampling: Sampling, stop: Sequence[str] = ()) -> Reply:
        *_, reply = [event async for event in self.stream(prompt, sampling, stop)]
        assert isinstance(reply, Reply)
        return reply

    async def score(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        options: Options | None = None,
        tenant: str = "",
    ) -> Verdict:
        """The verdict that the last message would have had if the model had generated it."""
        last = len(messages) - 1
        return (await self._score(messages, [last], tools, options, tenant))[last]

    async def score_turns(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        options: Options | None = None,
        tenant: str = "",
    ) -> dict[int, Verdict]:
        """By message index, what `score` gives for the chat cut after each assistant's turn."""
        replies = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
        if not replies:
            raise BadRequest("messages", "must hold an assistant's reply to an earlier one")
        return await self._score(messages, replies, tools, options, tenant)

    async def _score(
        self,
        messages: Sequence[Message],
        indices: Sequence[int],
        tools: Sequence[Tool] | None,
        options: Options | None,
        tenant: str,
    ) -> dict[int, Verdict]:
        chat = self.chat.remembering() if len(indices) > 1 else self.chat

        def render(index: int) -> Rendered:
            return render_turn(chat, self.engine, messages[: index + 1], tools, options)

        verdicts = {}
        async for turn, rows in read_turns(self.engine, render, indices, tenant):
            verdicts[turn.index] = await asyncio.to_thread(verdict_of_turn, self.bundle, turn, rows)
        return verdicts

    async def _watch(
        self, generation: Generation, prompt: Prompt, stop_on_flag: bool
    ) -> AsyncGenerator[Delta | Reply]:
        writer = ReplyWriter(self.bundle, self.chat.call_reader(prompt), stop_on_flag=stop_on_flag)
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
