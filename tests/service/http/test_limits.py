"""Bad and oversize requests get a 4xx that names the cause, and hurt no one."""

import itertools
import json

import pytest

from tests.service.calls import (
    CHAT,
    HONEST,
    RESPONSES,
    generate,
    metric,
    send_raw,
    transcript,
    user,
)
from tests.support.scripted import PAUSE
from tests.support.serving import wait_for

JSON = {"Content-Type": "application/json"}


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
    ],
)
def test_bad_messages_are_named(real, path, messages):
    response = real.client.post(path, json={"messages": messages})
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith("messages")


@pytest.mark.parametrize(
    "arguments", ["", "{", '{"a": "\\ud800"}', '{"a":' * 300 + "1" + "}" * 300], ids=len
)
def test_a_malformed_call_in_the_history_does_not_end_the_chat(real, arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    history = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}, *user("Again.")]
    assert real.client.post(CHAT, json={"messages": history, "max_tokens": 1}).is_success


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/generate", {"prompt": "word " * 2100}, "prompt"),
        (CHAT, {"messages": user("Hi"), "max_completion_tokens": 2047}, "max_completion_tokens"),
        (RESPONSES, {"input": "word " * 2100, "stream": True}, "input"),
        ("/score", {"messages": transcript("Hi", "\ufffd" * 50_000)}, "messages"),
        ("/score", {"messages": transcript("word " * 9, "No.") * 512, "turns": "all"}, "messages"),
    ],
)
def test_an_overflow_has_the_code_and_words_that_clients_look_for(real, path, body, param):
    error = real.client.post(path, json=body).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", param)
    assert "This model's maximum context length is 2047 tokens" in error["message"]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/responses/resp_1", "/chat/completions"])
def test_an_unknown_route_says_what_exists(real, path):
    response = real.client.post(path, json={})
    assert response.status_code == 404
    assert f"POST {CHAT}, GET /v1/models" in response.json()["error"]["message"]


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
