"""What Prometheus scrapes. Every label comes from a fixed list, the model's name or the probe.

Each series exists at 0 before its first event, which `increase()` would otherwise miss.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from checkengine_service.events.outbox import Backlog

ROUTES = (
    "/generate",
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
    "/score",
    "/explain",
    "/events",
    "/verdicts",
    "other",
)
STATUSES = ("200", "400", "401", "403", "404", "413", "429", "499", "500", "501", "503", "other")

_POLLED = ("/metrics", "/healthz", "/readyz")


class QueueState(NamedTuple):
    """How busy the service is at this moment."""

    in_flight: int  # admitted and not yet finished, the queued ones included
    queued: int
    queue_limit: int
    ready: bool  # what /readyz says


@dataclass(frozen=True)
class State(Collector):
    """A replica at the moment of one scrape."""

    model: str  # empty while it loads
    load: QueueState
    backlog: Backlog
    event_log_up: bool
    redis_up: bool | None

    def collect(self) -> Iterator[Metric]:
        load, backlog = self.load, self.backlog
        redis_up = float("nan") if self.redis_up is None else self.redis_up
        for name, value, about in [
            ("ready", load.ready, "1 while this replica can serve."),
            ("requests_in_flight", load.in_flight, "Requests admitted and not yet finished."),
            ("queue_depth", load.queued, "Requests waiting for their turn."),
            ("queue_limit", load.queue_limit, "The queue depth beyond which requests are refused."),
            ("event_log_up", self.event_log_up, "1 while the event log can be written."),
            ("event_backlog", backlog.size, "Events and reviews that Redis does not have yet."),
            ("event_backlog_age_seconds", backlog.age_seconds, "The backlog's longest wait."),
            ("redis_up", redis_up, "1 while Redis works, 0 while it fails, and NaN without one."),
        ]:
            gauge = GaugeMetricFamily(f"checkengine_{name}", about, labels=["model"])
            gauge.add_metric([self.model], value)
            yield gauge


class ServiceMetrics(Collector):
    """The HTTP answers, and the series of every model that is watched."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # they double the series
        self.by_model: dict[str, Collector] = {}
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "checkengine_requests_total", "HTTP answers.", ["route", "status"], registry=registry
        )
        for route in ROUTES:
            for status in STATUSES:
                self._requests.labels(route, status)

    def count_request(self, path: str, status: int) -> None:
        """Count any HTTP answer. The status is 499 for a client that left before it."""
        if path not in _POLLED:
            has_id = path.startswith(("/events/", "/verdicts/"))
            route = f"/{path.split('/')[1]}" if has_id else path
            self._requests.labels(_among(ROUTES, route), _among(STATUSES, str(status))).inc()

    def collect(self) -> Iterator[Metric]:
        yield from self._registry.collect()
        # A family may appear only once in a scrape, with all models' series.
        for first, *others in zip(
            *(each.collect() for each in self.by_model.values()), strict=True
        ):
            first.samples += [sample for other in others for sample in other.samples]
            yield first

    def render(self, state: State) -> bytes:
        return generate_latest(state) + generate_latest(self)


def _among(known: tuple[str, ...], value: str) -> str:
    return value if value in known else "other"
