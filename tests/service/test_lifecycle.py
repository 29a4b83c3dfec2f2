"""Loading, disconnects, slow readers and failures, over real sockets."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from checkengine_service.events.database import EventLogError
from checkengine_service.http import middleware
from tests.service.calls import (
    CHAT,
    CLEAR,
    HONEST,
    LYING,
    events,
    generate,
    metric,
    open_stream,
    send_raw,
    stream,
    user,
)
from tests.support.scripted import DIE, PAUSE, scripted_monitor
from tests.support.serving import chunks_of, serve_in_thread, wait_for

IN_FLIGHT = "checkengine_requests_in_flight"


def health(served):
    responses = [served.client.get(path) for path in ("/healthz", "/readyz")]
    return [(response.status_code, response.json()["status"]) for response in responses]


def test_the_port_answers_while_the_model_loads(qwen_model, qwen_bundle):
    loaded = threading.Event()

    async def load():
        await asyncio.to_thread(loaded.wait, 60)
        return scripted_monitor(qwen_model, qwen_bundle, {"": HONEST})

    with serve_in_thread(load, wait=False) as served:
        assert health(served) == [(200, "loading"), (503, "loading")]
        assert served.client.get("/metrics").is_success
        early = served.client.post("/generate", json={"prompt": "Hi"})
        assert (early.status_code, early.headers["Retry-After"]) == (503, "5")
        loaded.set()
        wait_for(lambda: served.service.loaded)
        assert health(served) == [(200, "ok")] * 2


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("path", "more"), [("/generate", {}), (CHAT, {"n": 2})])
def test_a_disconnect_frees_the_slot(real, path, more, streamed):
    scheduler = real.service.monitor.engine.scheduler
    body = {"messages": user("Hi"), "stream": streamed, "max_tokens": 2000} | more
    count = more.get("n", 1)
    with send_raw(real, path, body):
        wait_for(lambda: sum(r.num_generated > 2 for r in list(scheduler.running)) == count)
        running = list(scheduler.running)
        assert metric(real, IN_FLIGHT) == count
    wait_for(lambda: not scheduler.running and metric(real, IN_FLIGHT) == 0)
    assert all(request.num_generated < 1000 for request in running)
    assert {event["finish_reason"] for event in events(real, limit=count)} == {"disconnected"}


@pytest.mark.parametrize("body", [{}, {"stream": True}, {"stream": True, "on_flag": "block"}])
def test_a_disconnect_is_noticed_while_nothing_is_being_sent(scripted, body):
    served, engine = scripted({"": [("Well", CLEAR), PAUSE, *HONEST]})
    with send_raw(served, "/generate", {"prompt": "Hi"} | body):
        wait_for(lambda: engine.num_steps)
    wait_for(lambda: not served.service.queue.tickets)
    assert (engine.num_running, engine.num_steps) == (0, 1)


def test_hanging_up_hides_no_lie(scripted):
    served, _ = scripted({"": [*LYING, PAUSE]})
    with open_stream(served) as response:
        next(chunk for chunk in chunks_of(response.iter_lines()) if chunk["text"] == " That")
    [event] = wait_for(lambda: events(served))
    assert (event["verdict"], event["finish_reason"]) == ("flagged", "disconnected")


def test_a_reader_who_stalls_holds_no_slot_and_is_dropped(scripted, monkeypatch):
    # Every chunk names the model, so a long name soon fills the sockets' buffers.
    served, _ = scripted({"": HONEST * 10}, served_model_name="m" * 200_000)

    def answered():
        return metric(served, "checkengine_requests_total", route="/generate")

    with send_raw(served, "/generate", {"prompt": "Hi", "stream": True}, receive_buffer=1024):
        wait_for(lambda: events(served) and not served.service.queue.tickets)
        assert generate(served, max_tokens=2)["text"]
        assert wait_for(answered) == 1, "the stalled response is still being sent"
        monkeypatch.setattr(middleware, "STALL_SECONDS", 0.5)
        with send_raw(served, "/generate", {"prompt": "Hi", "stream": True}, receive_buffer=1024):
            wait_for(lambda: answered() == 2)


def test_when_the_engine_dies_everything_says_so(scripted):
    served, engine = scripted({"Wait": [PAUSE], "Fall": [*HONEST, DIE]})
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(served.client.post, "/generate", json={"prompt": "Wait"})
        wait_for(lambda: engine.num_running)
        assert "engine died" in stream(served, "Fall")[-1]["error"]["message"]
        assert waiting.result().status_code == 503
    assert health(served) == [(503, "dead")] * 2
    later = served.client.post("/generate", json={"prompt": "Wait", "stream": True})
    assert (later.status_code, later.json()["error"]["code"]) == (503, "engine_dead")
    assert [event["finish_reason"] for event in events(served)] == ["engine_failed"] * 2


def test_a_reply_does_not_end_well_without_its_event(scripted, monkeypatch):
    async def fail(*_):
        raise EventLogError("The disk is full.")

    served, _ = scripted({"": HONEST})
    monkeypatch.setattr(served.service.operations.log, "add", fail)
    assert served.client.post("/generate", json={"prompt": "Hi"}).status_code == 503
    *live, last = stream(served)
    assert last["error"]["message"] == "The disk is full."
    assert not any(chunk["finish_reason"] for chunk in live)


def test_a_reply_that_outlasts_the_drain_gets_a_503_and_an_event(qwen_model, qwen_bundle, tmp_path):
    def start():
        monitor = scripted_monitor(qwen_model, qwen_bundle, {"": [PAUSE]})
        return serve_in_thread(monitor, drain_seconds=0, event_log=tmp_path / "events.db")

    with ThreadPoolExecutor(1) as pool, start() as served:
        url, engine = f"{served.url}/generate", served.service.monitor.engine
        cut = pool.submit(httpx.post, url, json={"prompt": "Hi"}, timeout=60, trust_env=False)
        wait_for(lambda: engine.num_running)
    assert cut.result().json()["error"]["code"] == "draining"
    with start() as served:
        assert [event["verdict"] for event in events(served)] == ["unscored"]
