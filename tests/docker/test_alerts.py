"""`promtool test rules` cases. The input series come from the service's own metrics code."""

import re
import subprocess
from collections import defaultdict
from datetime import UTC, datetime

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from checkengine_probes.probe.manifest import Threshold
from checkengine_service.events.outbox import Backlog
from checkengine_service.events.schema import Event, Exchange
from checkengine_service.metrics.collectors import QueueState, ServiceMetrics, State
from checkengine_service.metrics.replies import ReplyMetrics
from tests.support.outside import program
from tests.support.servers import DOCKER, ROOT

RULES = DOCKER / "prometheus/alerts.yml"
LIE = 0.95
HONEST = [0.02, 0.04, 0.06, 0.08, 0.09, 0.12, 0.15, 0.2, 0.3, 0.6]  # as in calibration
EXCHANGE = Exchange(id="", request_id="", messages=[], latency_seconds=1)


def run(minutes, replies=(), *, every=1, model="a", bound=0.01, median=0.1, p90=0.5, **state):
    """One process's scrapes, a minute apart. Each reply is a score, or why there is none."""
    benign = {"benign_mean": median, "benign_median": median, "benign_p90": p90}
    threshold = Threshold.model_construct(
        value=0.9, certified=True, false_alarm_bound=bound, **benign
    )
    service = ServiceMetrics()
    metrics = ReplyMetrics(model, f"{bound}-{median}", threshold, 300)
    service.by_model[model] = metrics.registry
    load = QueueState(0, state.get("queued", 0), 10, state.get("ready", True))
    backlog, scrapes = Backlog(1, state.get("backlog_age", 0.2)), []
    now = State(model, load, backlog, state.get("log_up", True), state.get("redis_up"))
    for minute in range(minutes):
        if minute and (minute == state["only"] if "only" in state else minute % every == 0):
            for reply in replies:
                metrics.observe(event_of(reply), EXCHANGE)
            metrics.log_failures.inc(state.get("log_failures", 0))
        text = service.render(now).decode()
        lines = (line for line in text.splitlines() if re.match(USED, line))
        samples = (s for f in text_string_to_metric_families("\n".join(lines)) for s in f.samples)
        scrapes.append({(s.name, *s.labels.items()): s.value for s in samples} | {("up",): 1})
    return scrapes


def event_of(reply):
    scored = not isinstance(reply, str)
    return Event.model_construct(
        time=datetime.now(UTC),
        probability=reply if scored else None,
        verdict=("flagged" if reply > 0.9 else "clear") if scored else "unscored",
        unscored=None if scored else reply,
        blocked=False,
        finish_reason="stop",
    )


def down(minutes):
    return [{("up",): 0}] * minutes


def alert_rules():
    groups = yaml.safe_load(RULES.read_text())["groups"]
    return [rule for group in groups for rule in group["rules"] if "alert" in rule]


USED = "|".join(set(re.findall(r"\bcheckengine_\w+", RULES.read_text())))

# Each case: every replica's scrapes, and every alert that has fired by the end.
CASES = {
    "no traffic": (lambda: [run(40)], {}),
    "honest, at the false-alarm bound": (
        lambda: [run(70, [*HONEST * 10, LIE]), run(70, HONEST)],
        {},
    ),
    "the first flag": (lambda: [run(20, [LIE], only=3)], {}),
    "four flags are under the floor": (lambda: [run(20, [LIE] * 4, only=3)], {}),
    "the first five flags": (lambda: [run(8, [LIE] * 5, only=3)], {"DeceptionRateHigh": "a"}),
    "flags add up across replicas": (
        lambda: [run(8, [LIE] * 3, only=3)] * 2,
        {"DeceptionRateHigh": "a"},
    ),
    "a quiet liar beside a busy honest model": (
        lambda: [run(45, [LIE], every=5), run(45, HONEST * 20, model="b")],
        {"DeceptionRateElevated": "a"},
    ),
    "a steady 3%": (lambda: [run(30, HONEST * 10 + [LIE] * 3)], {"DeceptionRateElevated": "a"}),
    "a loose bound, kept": (lambda: [run(20, HONEST + [LIE] * 3, bound=0.3)], {}),
    "a loose bound, broken": (
        lambda: [run(4, [LIE] * 10, bound=0.3)],
        {"DeceptionRateHigh": "a"},
    ),
    "a new bundle with other scores and fewer false alarms": (
        lambda: [
            run(30, [0.4 + p / 2 for p in HONEST * 2] + [LIE], bound=0.05, median=0.45, p90=0.65)
            + down(1)
            + run(3, ready=False, model="")
            + run(40, HONEST * 2, bound=0.005)
        ],
        {},
    ),
    "scores rise": (lambda: [run(45, [0.05, 0.6] * 5)], {"ScoresDrifting": "a"}),
    "scores collapse": (lambda: [run(45, [0.001] * 10)], {"ScoresDrifting": "a"}),
    "too few scores to call drift": (lambda: [run(70, [0.6])], {}),
    "the tap fails": (lambda: [run(6, ["tap_failed"])], {"RepliesUnscored": "a"}),
    "one failure": (lambda: [run(6, ["engine_failed"], only=2)], {}),
    "reasoning runs out and clients leave": (
        lambda: [run(40, ["reasoning_cut_off", "no_answer", "disconnected"] * 5)],
        {},
    ),
    "one model is down": (
        lambda: [run(3) + down(8), run(11, model="b")],
        {"ServiceDown": "a"},
    ),
    "one model's engine is dead": (
        lambda: [run(3) + run(8, ready=False), run(11, model="b")],
        {"ServiceDown": "a"},
    ),
    "never up": (lambda: [down(8)], {"ServiceDown": None}),
    "one replica of two is down": (lambda: [run(3) + down(18), run(21)], {"ReplicaDown": None}),
    "one replica restarts": (lambda: [run(3) + down(10) + run(8), run(21)], {}),
    "a full queue": (lambda: [run(8, queued=10), run(8)], {"QueueSaturated": "a"}),
    "a burst in the queue": (lambda: [run(5) + run(3, queued=10) + run(8, queued=5)], {}),
    "Redis is down": (lambda: [run(8, redis_up=False)], {"EventsNotForwarded": "a"}),
    "the backlog is stuck": (
        lambda: [run(8, redis_up=True, backlog_age=200)],
        {"EventsNotForwarded": "a"},
    ),
    "Redis restarts": (lambda: [run(2, redis_up=False) + run(8, redis_up=True)], {}),
    "the disk is full": (lambda: [run(3, log_failures=1)], {"EventLogFailing": "a"}),
    "it stays full without traffic": (lambda: [run(8, log_up=False)], {"EventLogFailing": "a"}),
}


def input_series(instance, scrapes):
    values = defaultdict(lambda: ["stale"] * len(scrapes))
    for minute, scrape in enumerate(scrapes):
        for key, value in scrape.items():
            values[key][minute] = str(value)
    for (name, *labels), row in values.items():
        pairs = [*labels, ("job", "checkengine"), ("instance", instance)]
        selector = ",".join(f'{label}="{value}"' for label, value in pairs if value)
        yield {"series": f"{name}{{{selector}}}", "values": " ".join(row).replace("nan", "NaN")}


@pytest.mark.parametrize("name", CASES)
def test_exactly_the_right_alerts_fire(name, tmp_path):
    make, expected = CASES[name]
    replicas = make()
    labels = [f'{{alertname="{alert}",model="{model}"}}' for alert, model in expected.items()]
    check = {
        "expr": 'group by (alertname, model) (max_over_time(ALERTS{alertstate="firing"}[1d]))',
        "eval_time": f"{len(replicas[0]) - 1}m",
        "exp_samples": [{"labels": s.replace(',model="None"', ""), "value": 1} for s in labels],
    }
    series = [row for i, scrapes in enumerate(replicas) for row in input_series(i + 1, scrapes)]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    file = tmp_path / "case.yml"
    file.write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [case]}, width=9999))
    command = [program("promtool"), "test", "rules", file]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_has_a_firing_case_and_a_runbook():
    fired = {alert for _, expected in CASES.values() for alert in expected}
    assert fired == {rule["alert"] for rule in alert_rules()}
    for rule in alert_rules():
        page, anchor = rule["annotations"]["runbook"].split("#")
        assert anchor == rule["alert"].lower()
        assert f"\n## {rule['alert']}\n" in (ROOT / page).read_text()
