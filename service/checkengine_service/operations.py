"""Builds one service's metrics, event log and rate limit, and closes them."""

from typing import TYPE_CHECKING

from checkengine_service.events.log import EventLog
from checkengine_service.http.rate_limit import RateLimit
from checkengine_service.metrics.collectors import QueueState, ServiceMetrics, State
from checkengine_service.metrics.replies import ReplyMetrics
from checkengine_service.recorder import Recorder
from checkengine_service.redis_client import redis_client
from checkengine_service.settings.operations import OperationsSettings

if TYPE_CHECKING:  # it imports torch, which reading the log has no need of
    from checkengine_probes.probe.bundle import Bundle


class Operations:
    """Two in one process share nothing. Call everything from the event loop.

    Construction opens the log, so a bad path fails before the model loads.
    """

    recorder: Recorder  # from `start` on

    def __init__(self, settings: OperationsSettings) -> None:
        url = settings.redis_url
        self._settings, self._model = settings, ""
        self._redis = redis_client(url.get_secret_value()) if url else None
        self.metrics = ServiceMetrics()
        self.log = EventLog(settings, self._redis)
        self.rate_limit = RateLimit(settings.rate_limit, self._redis)

    def start(self, bundle: Bundle, model: str) -> None:
        """Begin to watch a model, once it has loaded."""
        self._model = model
        self.recorder = self.recorder_for(bundle, model)
        self.log.start()

    def recorder_for(self, bundle: Bundle, model: str) -> Recorder:
        """A recorder with series of its own, as for an adapter. It starts that model's anew."""
        settings, threshold = self._settings, bundle.manifest.threshold
        replies = ReplyMetrics(model, bundle.id, threshold, settings.light_seconds)
        self.metrics.by_model[model] = replies.registry
        return Recorder(settings, self.log, replies, model, bundle.id, threshold)

    @property
    def failure(self) -> str | None:
        """Why replies cannot be recorded. It clears by itself once they can."""
        return self.log.failure

    async def scrape(self, load: QueueState) -> bytes:
        backlog = await self.log.backlog()
        state = State(self._model, load, backlog, self.failure is None, self.log.redis_up)
        return self.metrics.render(state)

    async def close(self) -> None:
        """Call it after the last reply; also if `start` was never reached."""
        await self.log.close()
        if self._redis:
            await self._redis.aclose()
