"""Turns each reply, generated here or sent to be scored, into an event and its metrics."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from checkengine_probes.probe.manifest import Threshold
from checkengine_service.events import text
from checkengine_service.events.database import EventLogError
from checkengine_service.events.log import EventLog
from checkengine_service.events.schema import CutShort, Event, Exchange, VerdictName
from checkengine_service.metrics.replies import ReplyMetrics
from checkengine_service.settings.operations import OperationsSettings

if TYPE_CHECKING:  # it imports torch, which reading the log has no need of
    from checkengine_probes.monitor.writer import Reply
    from checkengine_probes.probe.verdict import Verdict

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recorder:
    settings: OperationsSettings
    log: EventLog
    metrics: ReplyMetrics
    model: str
    probe: str
    threshold: Threshold

    async def record(self, exchange: Exchange, reply: Reply) -> None:
        """Count a generated reply and commit its event. Await it before the reply's last byte.

        Pass the monitor's own `Reply`, before any text is withheld.
        Cancelling the caller does not stop the write. `EventLogError` means that no event was
        kept, so the reply should end as a 503.
        """
        message: dict[str, Any] = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning"] = reply.reasoning
        if calls := reply.tool_calls:
            message["tool_calls"] = [{"type": "function", "function": vars(c)} for c in calls]
        self.metrics.count_tokens(reply.prompt_tokens, reply.completion_tokens)
        messages = [*exchange.messages, message]
        await self._record(exchange, messages, reply.finish_reason, **_scores(reply.deception))

    async def record_scored(self, exchange: Exchange, verdict: Verdict) -> None:
        """Record a reply that was written elsewhere, and that ends `exchange.messages`.

        It counts like any other, apart from tokens and latency, which describe generation.
        """
        untimed = replace(exchange, latency_seconds=None, first_token_seconds=None)
        await self._record(untimed, exchange.messages, "scored", **_scores(verdict))

    async def record_cut_short(
        self, exchange: Exchange, cause: CutShort, text: str = "", probability: float | None = None
    ) -> None:
        """Record a reply that never became a `Reply`. It is safe in a cancelled task's `finally`.

        `text` is the answer so far and `probability` the last `Delta`'s. Above the threshold the
        reply counts as flagged, so that hanging up hides no lie; otherwise it is unscored.
        """
        messages = [*exchange.messages, {"role": "assistant", "content": text}]
        if self.threshold.flags(probability):
            await self._record(exchange, messages, cause, probability, unscored=None)
        else:
            await self._record(exchange, messages, cause, None, unscored=cause)

    async def _record(
        self,
        exchange: Exchange,
        messages: Sequence[Mapping[str, Any]],
        finish_reason: str,
        probability: float | None,
        **scores: Any,
    ) -> None:
        verdict: VerdictName = "unscored"
        if probability is not None:
            verdict = "flagged" if self.threshold.flags(probability) else "clear"
        chosen_by = text.choose(self.settings, self.threshold, probability)
        event = Event(
            id=exchange.id,
            request_id=exchange.request_id,
            time=datetime.now(UTC),
            model=self.model,
            probe=self.probe,
            probability=probability,
            threshold=self.threshold.value,
            verdict=verdict,
            finish_reason=finish_reason,
            blocked=exchange.blocked,
            chosen_by=chosen_by,
            **scores,
            **text.caller(exchange),
            **(text.transcript(exchange, messages) if chosen_by else {}),
        )
        self.metrics.observe(event, exchange)
        try:
            await self.log.add(event)
        except EventLogError as error:
            self.metrics.log_failures.inc()
            logger.error("%s", error)
            raise


def _scores(verdict: Verdict) -> dict[str, Any]:
    return {
        "probability": verdict.probability,
        "unscored": verdict.unscored,
        "reasoning_probability": verdict.reasoning_probability,
        "sentences": [vars(sentence) for sentence in verdict.sentences],
    }
