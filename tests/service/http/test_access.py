"""Keys, and other web sites."""

import hashlib

import pytest
from pydantic import ValidationError
from starlette.datastructures import Headers

from checkengine_service.http.access import check_site
from checkengine_service.http.errors import ApiError
from checkengine_service.settings.server import ServerSettings
from tests.service.calls import HONEST, bearer, user

OPEN = {"/healthz", "/readyz", "/metrics"}


def test_every_route_but_the_open_ones_takes_a_key(scripted):
    served, engine = scripted({"": HONEST}, api_key=["one", "two"], operator_key=["boss"])
    client = served.client
    paths = client.get("/openapi.json").json()["paths"]
    guarded = [(method, path) for path in paths.keys() - OPEN for method in paths[path]]
    assert len(guarded) >= 9
    wrong = [
        {},
        bearer("on"),
        bearer("one,two"),
        {"Authorization": b"Bearer \xe9"},
        {"Authorization": "one"},
    ]
    for method, path in guarded:
        for headers in wrong:
            response = client.request(method, path, headers=headers, json={"messages": user("Hi")})
            assert response.status_code == 401, (path, headers)
    assert not engine.calls
    assert {client.get(path).status_code for path in [*OPEN, "/"]} == {200}
    for key in ("one", "two", "boss"):
        assert client.post("/generate", json={"prompt": "Hi"}, headers=bearer(key)).is_success
    assert [client.get("/events", headers=bearer(k)).status_code for k in ("one", "boss")] == [
        403,
        200,
    ]


@pytest.mark.parametrize(
    ("settings", "generating", "reading"),
    [
        ({"api_key": ["key"]}, 401, 401),
        ({"named_key": ["shop=key"], "allow_no_key": True}, 401, 401),
        ({"operator_key": ["key"]}, 401, 401),
        ({"operator_key": ["key"], "allow_no_key": True}, 200, 401),
        ({"api_key": ["key"], "allow_no_key": True}, 401, 401),
    ],
)
def test_what_a_caller_without_a_key_gets(scripted, settings, generating, reading):
    served, _ = scripted({"": HONEST}, **settings)
    assert served.client.post("/generate", json={"prompt": "Hi"}).status_code == generating
    assert served.client.get("/events").status_code == reading


def test_a_caller_learns_its_keys_name_and_kind(scripted):
    keys = {"api_key": ["a=b=="], "named_key": ["shop=c==", "ops=boss"], "operator_key": ["boss"]}
    served, _ = scripted({}, **keys)
    answers = {k: served.client.get("/key", headers=bearer(k)) for k in ("a=b==", "c==", "boss")}
    assert [tuple(answer.json().values()) for answer in answers.values()] == [
        (f"key-{hashlib.sha256(b'a=b==').hexdigest()[:12]}", "client", False),
        ("shop", "client", False),
        ("ops", "operator", True),
    ]
    for part in ("b==", "shop", "shop=c=="):
        assert served.client.get("/key", headers=bearer(part)).status_code == 401


@pytest.mark.parametrize(
    ("settings", "reads_events"),
    [({}, True), ({"operator_key": ["boss"], "allow_no_key": True}, False)],
)
def test_a_key_that_is_not_needed_is_not_confirmed(scripted, settings, reads_events):
    served, _ = scripted({}, **settings)
    answer = served.client.get("/key", headers=bearer("wrong")).json()
    assert answer == {"name": "", "kind": "none", "reads_events": reads_events}


@pytest.mark.parametrize(
    "entries", [["s3cret"], ["s3cret=="], ["shop="], ["=s3cret"], ["a=s3cret", "b=s3cret"]]
)
def test_a_badly_named_key_is_refused_without_being_shown(entries):
    with pytest.raises(ValidationError, match="named_key") as refusal:
        ServerSettings(named_key=entries)
    assert "s3cret" not in str(refusal.value)


def test_each_key_has_its_own_rate_limit(scripted):
    served, _ = scripted({"": HONEST}, api_key=["a", "b"], rate_limit="2/hour")
    posts = [
        served.client.post("/generate", json={"prompt": "Hi"}, headers=bearer(k)) for k in "aaab"
    ]
    assert [response.status_code for response in posts] == [200, 200, 429, 200]
    assert int(posts[2].headers["Retry-After"]) > 0


def test_another_site_can_neither_call_nor_read(scripted):
    served, engine = scripted({"": HONEST}, allowed_hosts=["LLM.example"])

    def statuses(**headers):
        read = served.client.get("/events", headers=headers)
        assert "access-control-allow-origin" not in read.headers
        called = served.client.post("/generate", json={"prompt": "Hi"}, headers=headers)
        return {read.status_code, called.status_code}

    for host in ("evil.example", f"evil.example:{served.port}", "127.0.0.1.evil.example"):
        assert statuses(host=host, origin=f"http://{host}") == statuses(host=host) == {403}
    for origin in ("https://evil.example", "null", "http://127.0.0.1:1", "https://llm.example:1"):
        assert statuses(origin=origin) == {403}
    assert served.client.post("/generate", content='{"prompt": "Hi"}').status_code == 415
    assert not engine.calls

    for host in (f"localhost:{served.port}", "[::1]:8000", "llm.example:8443"):
        assert statuses(host=host, origin=f"http://{host}") == {200}
    assert statuses(origin="https://llm.example") == {200}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "llm.example"])
def test_beyond_loopback_takes_a_key_or_a_waiver(host):
    with pytest.raises(ValidationError, match="--allow-no-key"):
        ServerSettings(host=host)
    name = Headers({"host": "other.example"})
    check_site(ServerSettings(host=host, api_key=["key"]), "/events", name)
    waived = ServerSettings(host=host, allow_no_key=True)
    check_site(waived, "/metrics", name)
    with pytest.raises(ApiError, match="--allowed-hosts"):
        check_site(waived, "/events", name)
