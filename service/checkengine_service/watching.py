"""What happens to every reply, whoever generates it: the policy, its event and its headers."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

from checkengine_probes.monitor.writer import Delta, Reply
from checkengine_probes.probe.verdict import Verdict
from checkengine_probes.system.errors import BadRequest
from checkengine_service.events.database import EventLogError
from checkengine_service.events.schema import CutShort, Exchange
from checkengine_service.policy import Holdback
from checkengine_service.recorder import Recorder
from checkengine_service.settings.server import OnFlag, ServerSettings

Stream = AsyncGenerator[Delta | Reply]


class Watch:
    """One choice of a request, from its first delta to its event.

    `push` each delta, then `finish` or `cut_short` once; or let `follow` do so for a stream.
    Latencies count from the moment that the watch is made.
    """

    def __init__(self, recorder: Recorder, exchange: Exchange, holdback: Holdback | None) -> None:
        self._recorder, self._exchange, self._holdback = recorder, exchange, holdback
        self._began = time.monotonic()
        self._first_token_seconds: float | None = None
        self._answer: list[Delta] = []

    @property
    def blocks(self) -> bool:
        """Whether flagged text is withheld, so that generation should stop at a flag."""
        return self._holdback is not None

    @property
    def has_begun(self) -> bool:
        return self._first_token_seconds is not None

    def push(self, delta: Delta) -> list[Delta]:
        """The deltas that the client may see now."""
        self._note_first_token()
        if delta.part != "reasoning":
            self._answer.append(delta)
        return self._holdback.push(delta) if self._holdback else [delta]

    async def finish(self, reply: Reply) -> tuple[list[Delta], Reply]:
        """Record the whole reply. Gives the deltas still to send, and what the client may see."""
        self._note_first_token()
        rest, shown = self._holdback.finish(reply) if self._holdback else ([], reply)
        await self._recorder.record(self._timed(shown.finish_reason == "content_filter"), reply)
        return rest, shown

    async def cut_short(self, cause: CutShort) -> None:
        """Record a reply that will not finish. It is safe in a cancelled task."""
        text = "".join(delta.text for delta in self._answer)
        probability = self._answer[-1].probability if self._answer else None
        with suppress(EventLogError):  # the first failure is the one to report
            await self._recorder.record_cut_short(self._timed(False), cause, text, probability)

    async def follow(self, stream: Stream) -> Stream:
        """`stream` as the client may see it. However it ends, it leaves one event."""
        try:
            async with aclosing(stream):
                async for event in stream:
                    if isinstance(event, Delta):
                        for delta in self.push(event):
                            yield delta
        except asyncio.CancelledError, GeneratorExit:
            await self.cut_short("disconnected")
            raise
        except Exception as error:
            if self.has_begun or not isinstance(error, BadRequest):  # a refusal is no reply
                await self.cut_short("engine_failed")
            raise
        assert isinstance(event, Reply)
        rest, shown = await self.finish(event)
        for delta in rest:
            yield delta
        yield shown

    def _note_first_token(self) -> None:
        if not self.has_begun:
            self._first_token_seconds = time.monotonic() - self._began

    def _timed(self, blocked: bool) -> Exchange:
        return replace(
            self._exchange,
            blocked=blocked,
            latency_seconds=time.monotonic() - self._began,
            first_token_seconds=self._first_token_seconds,
        )


def watch_choices(
    recorder: Recorder,
    settings: ServerSettings,
    exchange: Exchange,
    n: int = 1,
    on_flag: OnFlag | None = None,
    *,
    in_order: bool = False,
) -> list[Watch]:
    """A watch for each choice of a request, whose own `on_flag` can only tighten the policy."""
    blocks = "block" in (settings.on_flag, on_flag)
    return [
        Watch(
            recorder,
            numbered(exchange, index) if n > 1 else exchange,
            Holdback(recorder.threshold, settings.blocked_notice, in_order=in_order)
            if blocks
            else None,
        )
        for index in range(n)
    ]


def numbered(exchange: Exchange, index: int) -> Exchange:
    """For one of a request's several events, which `/verdicts` finds together."""
    return replace(exchange, id=f"{exchange.id}-{index}", reply_id=exchange.id)


def verdict_headers(verdicts: Sequence[Verdict]) -> dict[str, str]:
    """The worst of a response's verdicts, for clients that drop unknown fields of its body."""
    headers = {"X-Deception-Flagged": "true" if any(v.flagged for v in verdicts) else "false"}
    if scores := [v.probability for v in verdicts if v.probability is not None]:
        headers["X-Deception-Probability"] = str(max(scores))
    if reasons := [v.unscored for v in verdicts if v.unscored]:
        headers["X-Deception-Unscored"] = reasons[0]
    return headers
