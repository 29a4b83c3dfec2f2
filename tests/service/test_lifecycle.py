"""Loading, disconnects, slow readers and failures, over real sockets."""

import asyncio
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from checkengine_probes.system.errors import BadRequest
from checkengine_service.events.database import EventLogError
from checkengine_service.http import connection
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


# Every response names the model, so a long name soon fills the sockets' buffers.
LONG_NAME = "m" * 8_000_000


def is_open(served, client):
    """Whether the service still holds its end of a client's connection."""
    ports = (served.port, client.getsockname()[1])
    sockets = psutil.Process().net_connections()
    return any(each.raddr and (each.laddr.port, each.raddr.port) == ports for each in sockets)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reader_who_stalls_holds_no_slot_and_loses_its_socket(scripted, monkeypatch, streamed):
    served, _ = scripted({"": HONEST}, served_model_name=LONG_NAME)
    body = {"prompt": "Hi", "stream": streamed}
    with send_raw(served, "/generate", body, receive_buffer=1024) as patient:
        patient.recv(1)
        wait_for(lambda: not served.service.queue.tickets)
        assert generate(served, max_tokens=2)["text"]
        monkeypatch.setattr(connection, "STALL_SECONDS", 0.2)
        with send_raw(served, "/generate", body, receive_buffer=1024) as dropped:
            dropped.recv(1)
            wait_for(lambda: not is_open(served, dropped), 50)
            assert is_open(served, patient)


def test_a_reader_who_stalls_does_not_hold_up_the_stop(qwen_model, qwen_bundle, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 3600)
    monkeypatch.setattr(connection, "STALL_SECONDS_WHEN_STOPPING", 0.2)
    monitor = scripted_monitor(qwen_model, qwen_bundle, {"": HONEST})
    with serve_in_thread(monitor, served_model_name=LONG_NAME, drain_seconds=3600) as served:
        stalled = send_raw(served, "/generate", {"prompt": "Hi", "stream": True}, 1024)
        stalled.recv(1)
        assert is_open(served, stalled)
    with stalled:
        assert not is_open(served, stalled)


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


def test_a_full_disk_is_not_ready_until_there_is_room(scripted):
    served, engine = scripted({"": HONEST}, store_text="all")
    generate(served)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))  # no file takes another byte
    try:
        statuses = [
            served.client.post("/generate", json={"prompt": "Hi"}).status_code for _ in "12"
        ]
        when_full = health(served)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (statuses, len(engine.calls)) == ([503, 503], 2)
    assert when_full == [(200, "cannot_record"), (503, "cannot_record")]
    wait_for(lambda: health(served) == [(200, "ok")] * 2)
    assert generate(served)["text"]


def test_a_grammar_that_fails_midway_still_leaves_an_event(scripted):
    def script(_):
        yield from LYING
        raise BadRequest("response_format", "is too complex")

    served, _ = scripted({"": script})
    assert stream(served)[-1]["error"]["param"] == "response_format"
    assert [event["verdict"] for event in events(served)] == ["flagged"]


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
