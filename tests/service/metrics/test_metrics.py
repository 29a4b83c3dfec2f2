import math
import subprocess
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkengine_probes.probe.bundle import load_bundle
from checkengine_probes.probe.verdict import Unscored
from checkengine_service.metrics.light import Light
from tests.support.outside import program

pytestmark = pytest.mark.anyio


def lint(text):
    command = [program("promtool"), "check", "metrics"]
    return subprocess.run(command, input=text, text=True, capture_output=True, check=False)


def series(text):
    return {line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")}


async def test_traffic_adds_no_series_and_promtool_accepts_them(replica):
    one = await replica(store_text="all")
    before = (await one.client.get("/metrics")).text
    for verdict in ("clear", "flagged", "unscored"):
        assert await one.metric("responses_total", verdict=verdict) == 0
    for reason in get_args(Unscored):
        assert await one.metric("unscored_total", reason=reason) == 0

    for probability in (0.1, 0.95, None):
        await one.reply(probability, blocked=True)
    await one.operations.recorder.record_cut_short(one.exchange(), "engine_failed")
    one.operations.metrics.count_request("/a-path-that-a-user-typed", 418)
    after = (await one.client.get("/metrics")).text
    assert series(after) == series(before)
    linted = lint(after)
    assert (linted.returncode, linted.stderr) == (0, "")


async def test_two_apps_count_their_own_replies(replica):
    one, other = await replica(), await replica()
    for probability in (0.2, 0.6, 1.0, None):
        await one.reply(probability, blocked=probability == 1)
    one.operations.metrics.count_request("/generate", 429)
    one.operations.metrics.count_request("/verdicts/gen-1", 404)
    assert await one.metric("requests_total", route="/verdicts", status="404") == 1
    assert await one.metric("responses_total", verdict="clear") == 2
    assert await one.metric("responses_total", verdict="flagged") == 1
    assert await one.metric("unscored_total", reason="reasoning_cut_off") == 1
    assert await one.metric("blocked_total") == 1
    assert await one.metric("deception_probability_count") == 3
    assert await one.metric("deception_probability_recent") == pytest.approx(0.6)
    assert await one.metric("expected_false_alarms_total") == pytest.approx(0.03)
    assert await one.metric("above_benign_total", percentile="50") == 2
    assert await one.metric("above_benign_total", percentile="90") == 1
    assert await one.metric("tokens_total", kind="prompt") == 28
    assert await one.metric("requests_total", route="/generate", status="429") == 1
    assert await one.metric("queue_depth", model="tiny") == 2
    assert await one.metric("light") == 1
    assert await other.metric("responses_total", verdict="clear") == 0
    assert await other.metric("light") == 0
    assert math.isnan(await other.metric("deception_probability_recent"))


async def test_a_second_model_has_its_own_series_in_the_same_families(replica, qwen_bundle):
    one = await replica()
    await one.reply(0.1)
    one.operations.recorder = one.operations.recorder_for(load_bundle(qwen_bundle), "adapter")
    await one.reply(0.95)
    assert [await one.metric("light", model=model) for model in ("tiny", "adapter")] == [0, 1]
    linted = lint((await one.client.get("/metrics")).text)
    assert (linted.returncode, linted.stderr) == (0, "")


def test_the_light_ignores_false_alarms_and_goes_off_with_time():
    now = 0
    light = Light(0.01, 300, lambda: now)
    for index in range(200):
        light.observe(0.5, flagged=index < 4)
    assert not light.on
    now = 100
    for _ in range(7):
        light.observe(1, flagged=True)
    assert light.on
    now = 399
    assert light.on
    now = 401
    assert not light.on


def test_a_loose_bound_leaves_the_light_within_reach():
    light = Light(0.4, 300)
    light.observe(1, flagged=True)
    assert light.on


@given(st.lists(st.tuples(st.integers(0, 8), st.floats(0, 1)), min_size=1))
def test_the_light_equals_a_count_of_the_window(steps):
    now, seen = 0, []
    light = Light(0.05, 10, lambda: now)
    for pause, probability in steps:
        now += pause
        seen.append((now, probability))
        light.observe(probability, probability > 0.9)
    window = [probability for time, probability in seen if time >= now - 10]
    assert light.mean_probability == pytest.approx(sum(window) / len(window))
    assert light.on == (sum(p > 0.9 for p in window) > len(window) / 4)
