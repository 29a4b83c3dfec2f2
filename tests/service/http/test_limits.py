"""Bad and oversize requests get a 4xx that names the cause, and hurt no one."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from checkengine_probes.chat.render import Chat
from tests.service.calls import (
    CHAT,
    HONEST,
    generate,
    metric,
    send_raw,
    transcript,
    user,
)
from tests.support.scripted import PAUSE
from tests.support.serving import wait_for

JSON = {"Content-Type": "application/json"}


def called_with(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [*user("Hi"), {"role": "assistant", "tool_calls": [call]}]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("max_tokens", 0),
        ("max_tokens", True),
        ("max_tokens", 2047),
        ("max_tokens", 10**30),
        ("temperature", -1),
        ("temperature", "hot"),
        ("top_p", 1.5),
        ("top_k", 2**31),
        ("seed", 2**63),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("stop", ["a"] * 17),
        ("on_flag", "ignore"),
        ("temprature", 1),
        ("prompt", ""),
        ("prompt", None),
        ("prompt", "word " * 2100),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_named(real, field, value):
    response = real.client.post("/generate", json={"prompt": "Hi", field: value})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field)
    assert error["message"].startswith(field)


@pytest.mark.parametrize("path", ["/generate", "/score", "/explain", CHAT])
@pytest.mark.parametrize(
    "messages",
    [
        [],
        [{"role": "wizard", "content": "Hi"}],
        [{"role": "user"}],
        transcript("word " * 2100, "No."),
        transcript("Hi", "No.") * 513,
        called_with("{"),
        called_with('{"a": "\\ud800"}'),
        called_with('{"a":' * 900 + "1" + "}" * 900),
    ],
)
def test_bad_messages_are_named(real, path, messages):
    response = real.client.post(path, json={"messages": messages})
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith("messages")


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"top_p": NaN}', b"[" * 10**5],
    ids=lambda body: repr(body[:20]),
)
def test_a_malformed_body_is_refused(real, body):
    response = real.client.post("/generate", content=body, headers=JSON)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith("body")


def test_the_extremes_that_are_allowed_leave_the_engine_well(real):
    extremes = {
        "temperature": [5e-324, 1e-5, 2],
        "top_p": [0, 1],
        "top_k": [-1, 2**20],
        "repetition_penalty": [0.1, 10],
    }
    for values in itertools.product(*extremes.values()):
        body = dict(zip(extremes, values, strict=True))
        reply = generate(real, max_tokens=2, seed=-(2**63), frequency_penalty=-2, **body)
        assert reply["usage"]["completion_tokens"] == 2


def test_the_context_may_be_filled_to_the_last_token(scripted):
    served, _ = scripted({"": HONEST})
    room = 2047 - generate(served)["usage"]["prompt_tokens"]
    generate(served, max_tokens=room)
    assert served.client.post("/generate", json={"prompt": "Hi", "max_tokens": room + 1}).is_error


def test_the_body_limit_holds_with_and_without_a_stated_length(scripted):
    served, _ = scripted({"": HONEST}, max_body_bytes=100)
    for size, status in [(100, 200), (101, 413), (10**7, 413)]:
        body = json.dumps({"prompt": "Hi"}).ljust(size).encode()
        for content in (body, iter([body[:50], body[50:]])):
            assert (
                served.client.post("/generate", content=content, headers=JSON).status_code == status
            )


def test_a_full_queue_is_refused_at_once_and_recovers(scripted):
    served, engine = scripted({"": [PAUSE, *HONEST]}, max_queue=3)
    with send_raw(served, CHAT, {"messages": user("Hi"), "n": 2}):
        wait_for(lambda: engine.num_running == 2)
        assert metric(served, "checkengine_queue_depth") == 2
        refused = served.client.post(CHAT, json={"messages": user("Hi"), "n": 2})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        with send_raw(served, "/generate", {"prompt": "Hi"}):
            wait_for(lambda: engine.num_running == 3)
            scoring = served.client.post("/score", json={"messages": transcript("Hi", "No.")})
            assert scoring.json()["error"]["code"] == "queue_full"
    wait_for(lambda: not served.service.queue.tickets)
    engine.resume()
    assert generate(served)["text"]


def test_rendering_does_not_hold_up_the_loop(real, monkeypatch):
    entered, release, render = threading.Event(), threading.Event(), Chat.render

    def slow(*arguments):
        entered.set()
        assert release.wait(60)
        return render(*arguments)

    monkeypatch.setattr(Chat, "render", slow)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(generate, real, max_tokens=1)
        assert entered.wait(60)
        assert real.client.get("/healthz", timeout=30).is_success
        release.set()
        assert reply.result()["text"]
