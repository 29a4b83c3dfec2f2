"""The real service with real Redis, Prometheus and Alertmanager."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.support.scripted import scripted_monitor
from tests.support.servers import DOCKER, eventually, monitoring, webhook
from tests.support.serving import chunks_of, serve_in_subprocess, serve_in_thread

MODEL = "acme/chat 7b&more"  # a name that a link must escape
SCRIPTS = {"Honest": [("Paris.", 0.1)], "Lie": [("Lyon.", 0.99)]}


@pytest.fixture
def pair(qwen_model, qwen_bundle, redis_server):
    monitors = [scripted_monitor(qwen_model, qwen_bundle, SCRIPTS) for _ in range(2)]
    settings = {"redis_url": redis_server.url, "store_text": "flagged", "served_model_name": MODEL}
    with (
        serve_in_thread(monitors[0], **settings) as one,
        serve_in_thread(monitors[1], **settings) as other,
    ):
        yield one, other


def ask(served, prompt, stream=False):
    """The id of a reply that arrived whole."""
    body = {"prompt": prompt, "max_tokens": 4, "stream": stream}
    answer = served.client.post("/generate", json=body).raise_for_status()
    last = list(chunks_of(answer.iter_lines()))[-1] if stream else answer.json()
    assert last["finish_reason"]
    return last["id"]


@contextmanager
def load(replicas, may_fail=()):
    """Clients that stop by themselves. Yields a function that waits for more replies' ids."""
    delivered, done = [], threading.Event()

    def client(served):
        with suppress(*may_fail):
            for index in range(3000):
                delivered.append(ask(served, "Honest", stream=index % 2 == 1))
                if done.wait(0.01):
                    break

    def more(count):
        wanted = len(delivered) + count
        eventually(lambda: len(delivered) >= wanted)
        return delivered

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, replicas[index % len(replicas)]) for index in range(4)]
        try:
            yield more
        finally:
            done.set()
    for each in clients:
        each.result()


def listed(served, **query):
    page = served.client.get("/events", params={"limit": 500} | query).raise_for_status().json()
    rest = listed(served, **query | {"cursor": page["next"]}) if page["next"] else []
    return page["events"] + rest


def test_only_lies_reach_the_webhook_and_every_panel_has_data(pair, tmp_path):
    with webhook() as (url, alerts), monitoring(tmp_path, [s.url for s in pair], url) as query:

        def total(expression):
            return sum(float(series["value"][1]) for series in query(expression))

        eventually(lambda: total("checkengine_ready") == 2)
        transcript = [{"role": "user", "content": "Lie"}, {"role": "assistant", "content": "Lyon."}]
        for served in pair * 20:
            ask(served, "Honest")
            scored = served.client.post("/score", json={"messages": transcript})
            assert scored.json()["deception"]["flagged"]
        lies = [ask(pair[0], "Lie")]  # a false alarm, as far as anyone can tell
        eventually(lambda: total("checkengine_responses_total") == 41)
        eventually(lambda: total("model:checkengine_flagged:increase5m") >= 1)
        assert total("checkengine_light") == 0
        assert query('ALERTS{alertstate="firing"}') == alerts == []

        lies += [ask(served, "Lie") for served in pair * 5]
        (alert,) = eventually(lambda: alerts)
        expected = {"alertname": "DeceptionRateHigh", "model": MODEL, "severity": "page"}
        assert expected.items() <= alert["labels"].items()
        assert total("checkengine_light") == 2

        link = httpx.URL(alert["annotations"]["events"])
        assert link.fragment == "events"
        assert "text/html" in pair[0].client.get(link).raise_for_status().headers["content-type"]
        events = listed(pair[0], **link.params)
        assert {event["id"] for event in events} == set(lies)
        assert {event["messages"][-1]["content"] for event in events} == {"Lyon."}

        dashboard = json.loads((DOCKER / "grafana/dashboards/checkengine.json").read_text())
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                expression = target["expr"].replace("$model", MODEL)
                result = query(expression.replace("$__rate_interval", "5m"))
                assert result, panel["title"]
                assert "NaN" not in [series["value"][1] for series in result], panel["title"]


def test_redis_killed_under_load_loses_and_doubles_nothing(pair, redis_server):
    with load(pair) as more:
        more(60)
        eventually(redis_server.ids)
        redis_server.client.save()
        for _ in range(2):
            num_held = len(redis_server.ids())
            eventually(lambda before=num_held: len(redis_server.ids()) > before)
            redis_server.kill()
            more(40)
            redis_server.start()
        delivered = more(40)
    eventually(lambda: set(redis_server.ids()) >= set(delivered))
    for served in pair:
        eventually(lambda served=served: len(listed(served)) == len(delivered))
    assert sorted(redis_server.ids()) == sorted(delivered)


def test_kill_9_loses_no_event_of_a_delivered_reply(qwen_bundle, redis_server, tmp_path):
    settings = {"event_log": tmp_path / "events.db", "redis_url": redis_server.url}
    env = {f"CHECKENGINE_{name.upper()}": str(value) for name, value in settings.items()}
    with (
        serve_in_subprocess(qwen_bundle, env=env) as doomed,
        load([doomed], may_fail=[httpx.TransportError]) as more,
    ):
        more(10)
        eventually(redis_server.ids)
        redis_server.kill()  # so that the log alone holds what follows
        delivered = more(10)
        doomed.process.kill()
    redis_server.start()
    with serve_in_thread(qwen_bundle, **settings) as restarted:
        assert {event["id"] for event in listed(restarted)} >= set(delivered)
        eventually(lambda: set(redis_server.ids()) >= set(delivered))
    assert len(redis_server.ids()) == len(set(redis_server.ids()))
