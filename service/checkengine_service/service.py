"""The state of one running service: its monitor, its health and the work that it has admitted."""

import time
from collections.abc import Sequence

from checkengine_probes.chat.render import Message
from checkengine_probes.engines import EngineName
from checkengine_probes.engines.base import token_limit
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.system.errors import BadRequest
from checkengine_service.explainer import Explainer
from checkengine_service.http.errors import ApiError, try_later
from checkengine_service.http.queue import Queue
from checkengine_service.metrics.collectors import QueueState
from checkengine_service.operations import Operations
from checkengine_service.schemas.native import Health
from checkengine_service.settings.operations import OperationsSettings
from checkengine_service.settings.server import ServerSettings

_LOADING_RETRY_SECONDS = 5


class Service:
    def __init__(
        self, settings: ServerSettings, operations: OperationsSettings, engine: EngineName
    ) -> None:
        self.settings = settings
        self.engine_name = engine
        self.operations = Operations(operations)
        self.started = int(time.time())
        self.draining = False
        self.queue = Queue(settings.max_queue)  # the engine's batch size bounds what is running
        self.explainer = Explainer()
        self._monitor: Monitor | None = None

    def start(self, monitor: Monitor) -> None:
        self.operations.start(monitor.bundle, self._name_of(monitor))
        self._monitor = monitor

    async def close(self) -> None:
        await self.operations.close()
        await self.explainer.close()
        if self._monitor:
            await self._monitor.engine.close()

    @property
    def loaded(self) -> bool:
        return self._monitor is not None

    @property
    def monitor(self) -> Monitor:
        """Raises a 503 unless the model can answer."""
        if self._monitor is None:
            raise try_later(503, "The model is still loading.", "loading", _LOADING_RETRY_SECONDS)
        if failure := self._monitor.engine.failure:
            raise ApiError(503, f"The service must be restarted: {failure}", code="engine_dead")
        return self._monitor

    @property
    def model_name(self) -> str:
        return self._name_of(self.monitor)

    @property
    def context_tokens(self) -> int:
        """For a prompt and its reply together."""
        return token_limit(self.monitor.engine.context_length)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model_name):
            message = f"model: {name!r} is not served here, {self.model_name!r} is"
            raise ApiError(404, message, code="model_not_found", param="model")

    def check_chat(self, model: str | None, messages: Sequence[Message]) -> None:
        self.check_model(model)
        if len(messages) > (limit := self.settings.max_messages):
            raise BadRequest("messages", f"are {len(messages)}, and the limit is {limit}")

    def check_recording(self) -> None:
        """Refuse work at once whose event could not be kept."""
        if failure := self.operations.failure:
            raise try_later(503, failure, "cannot_record")

    def health(self) -> Health:
        if self._monitor is None:
            return Health(status="loading")
        if failure := self._monitor.engine.failure:
            return Health(status="dead", reason=failure)
        if self.draining:
            return Health(status="draining")
        if failure := self.operations.failure:
            return Health(status="cannot_record", reason=failure)
        return Health(status="ok")

    def load(self) -> QueueState:
        queue, ready = self.queue, self.health().status == "ok"
        return QueueState(len(queue.tickets), queue.waiting().total(), queue.limit, ready)

    def _name_of(self, monitor: Monitor) -> str:
        return self.settings.served_model_name or monitor.checkpoint.name
