"""The series about one model's replies, its light among them."""

from collections.abc import Iterable
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from checkengine_probes.probe.manifest import Threshold
from checkengine_service.events.schema import CutShort, Event, Exchange, VerdictName
from checkengine_service.metrics.light import Light

UNSCORED = ("no_answer", "reasoning_cut_off", "tap_failed", "no_probe", *get_args(CutShort))

_PROBABILITIES = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class ReplyMetrics:
    """Counts each reply, and compares it with its own probe's calibration.

    So alerts can add the counters up across replicas, whichever bundles they serve.
    """

    def __init__(self, model: str, probe: str, threshold: Threshold, light_seconds: float) -> None:
        self.registry = registry = CollectorRegistry()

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
            "responses_total", "Replies, generated or recorded.", "verdict", get_args(VerdictName)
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
