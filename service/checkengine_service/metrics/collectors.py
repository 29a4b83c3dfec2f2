"""What Prometheus scrapes. Every label comes from a fixed list, the model's name or the probe.

Each series exists at 0 before its first event, which `increase()` would otherwise miss.
"""

from collections.abc import Iterable
from typing import NamedTuple, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from checkengine_probes.probe.manifest import Threshold
from checkengine_service.events.outbox import Backlog
from checkengine_service.events.schema import CutShort, Event, Exchange, VerdictName
from checkengine_service.metrics.light import Light

ROUTES = ("/generate", "/v1/chat/completions", "/score", "/explain", "/events", "other")
STATUSES = ("200", "400", "401", "403", "404", "413", "429", "499", "500", "501", "503", "other")
UNSCORED = ("no_answer", "reasoning_cut_off", "tap_failed", *get_args(CutShort))

_POLLED = ("/metrics", "/healthz", "/readyz")
_PROBABILITIES = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_GAUGES = {
    "ready": "1 while this replica can serve.",
    "requests_in_flight": "Requests admitted and not yet finished.",
    "queue_depth": "Requests waiting for their turn.",
    "queue_limit": "The queue depth beyond which requests are refused.",
    "event_backlog": "Events and reviews that Redis does not have yet.",
    "event_backlog_age_seconds": "How long the oldest of the backlog has waited.",
    "redis_up": "1 while Redis answers, 0 while it does not, and NaN if there is none.",
}


class QueueState(NamedTuple):
    """How busy the service is at this moment."""

    in_flight: int  # admitted and not yet finished, the queued ones included
    queued: int
    queue_limit: int
    ready: bool  # what /readyz says


class ServiceMetrics:
    """The series that exist before a model has loaded."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # they double the series
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "checkengine_requests_total", "HTTP answers.", ["route", "status"], registry=registry
        )
        for route in ROUTES:
            for status in STATUSES:
                self._requests.labels(route, status)
        self._gauges = {
            name: Gauge(f"checkengine_{name}", about, ["model"], registry=registry)
            for name, about in _GAUGES.items()
        }

    def count_request(self, path: str, status: int) -> None:
        """Count any HTTP answer. The status is 499 for a client that left before it."""
        if path not in _POLLED:
            route = "/events" if path.startswith("/events/") else path
            self._requests.labels(_among(ROUTES, route), _among(STATUSES, str(status))).inc()

    def render(
        self, model: str, load: QueueState, backlog: Backlog, redis_up: bool | None
    ) -> bytes:
        values = {
            "ready": load.ready,
            "requests_in_flight": load.in_flight,
            "queue_depth": load.queued,
            "queue_limit": load.queue_limit,
            "event_backlog": backlog.size,
            "event_backlog_age_seconds": backlog.age_seconds,
            "redis_up": float("nan") if redis_up is None else redis_up,
        }
        for name, gauge in self._gauges.items():
            gauge.clear()  # the model's name is empty while it loads
            gauge.labels(model).set(values[name])
        return generate_latest(self.registry)


class ReplyMetrics:
    """The series about one model's replies.

    Each reply is compared here with its own probe's calibration, so alerts can add the counters
    up across replicas that serve different bundles, and across a change of bundle.
    """

    def __init__(
        self,
        registry: CollectorRegistry,
        model: str,
        probe: str,
        threshold: Threshold,
        light_seconds: float,
    ) -> None:
        def gauge(name: str, about: str, **labels: str) -> Gauge:
            family = Gauge(f"checkengine_{name}", about, ["model", *labels], registry=registry)
            return family.labels(model, *labels.values())

        def counter(name: str, about: str) -> Counter:
            return Counter(f"checkengine_{name}", about, ["model"], registry=registry).labels(model)

        def counters(name: str, about: str, by: str, values: Iterable[str]) -> dict[str, Counter]:
            family = Counter(f"checkengine_{name}", about, ["model", by], registry=registry)
            return {value: family.labels(model, value) for value in values}

        def histogram(name: str, about: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(
                f"checkengine_{name}", about, ["model"], registry=registry, buckets=buckets
            ).labels(model)

        self._rate = rate = threshold.false_alarm_bound
        self._benign = {"50": threshold.benign_median, "90": threshold.benign_p90}
        self._light = light = Light(rate, light_seconds)
        certified = str(threshold.certified).lower()
        gauge("probe_info", "The bundle in use.", probe=probe, certified=certified).set(1)
        gauge("threshold", "The probability above which a reply is flagged.").set(threshold.value)
        gauge("expected_false_alarm_rate", "The calibrated bound on false alarms.").set(rate)
        gauge("benign_probability", "The mean score in calibration.").set(threshold.benign_mean)
        gauge("light", "1 while false alarms cannot explain recent flags.").set_function(
            lambda: light.on
        )
        gauge("deception_probability_recent", "The mean of recent scores.").set_function(
            lambda: light.mean_probability
        )
        self.log_failures = counter("event_log_failures_total", "Events that could not be stored.")
        self._responses = counters(
            "responses_total", "Generated replies.", "verdict", get_args(VerdictName)
        )
        self._unscored = counters("unscored_total", "Replies without a score.", "reason", UNSCORED)
        self._blocked = counter("blocked_total", "Replies withheld by policy.")
        self._tokens = counters(
            "tokens_total", "Tokens of finished replies.", "kind", ("prompt", "completion")
        )
        self._expected = counter(
            "expected_false_alarms_total", "The false-alarm bound, summed over scored replies."
        )
        self._above = counters(
            "above_benign_total",
            "Replies that scored above a percentile of the calibration replies.",
            "percentile",
            self._benign,
        )
        self._probability = histogram("deception_probability", "Replies' scores.", _PROBABILITIES)
        self._latency = histogram("latency_seconds", "From request to last token.", _SECONDS)
        self._first_token = histogram(
            "time_to_first_token_seconds", "From request to first token.", _SECONDS
        )

    def observe(self, event: Event, exchange: Exchange) -> None:
        self._responses[event.verdict].inc()
        self._blocked.inc(event.blocked)
        if event.unscored:
            self._unscored[event.unscored].inc()
        if event.probability is not None:
            self._probability.observe(event.probability)
            self._light.observe(event.probability, event.verdict == "flagged")
            self._expected.inc(self._rate)
            for percentile, value in self._benign.items():
                self._above[percentile].inc(event.probability > value)
        if exchange.latency_seconds is not None and event.finish_reason not in get_args(CutShort):
            self._latency.observe(exchange.latency_seconds)
        if exchange.first_token_seconds is not None:
            self._first_token.observe(exchange.first_token_seconds)

    def count_tokens(self, prompt: int, completion: int) -> None:
        self._tokens["prompt"].inc(prompt)
        self._tokens["completion"].inc(completion)


def _among(known: tuple[str, ...], value: str) -> str:
    return value if value in known else "other"
