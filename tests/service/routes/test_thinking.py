"""The thinking switch, on SmolLM3's chat template."""

import pytest

from checkengine_probes.monitor.startup import open_monitor
from tests.service.calls import CHAT, HONEST, RESPONSES, events, last_prompt, transcript, user
from tests.support.models import FLOAT32
from tests.support.serving import serve_in_thread

ON, OFF = ({"chat_template_kwargs": {"enable_thinking": value}} for value in (True, False))


def test_every_route_that_generates_takes_the_switch(scripted):
    served, _ = scripted({"": HONEST}, "smollm3", store_text="all")
    bodies = {
        "/generate": {"prompt": "Hi"},
        CHAT: {"messages": user("Hi")},
        RESPONSES: {"input": "Hi"},
    }

    def thinks(path, more):
        served.client.post(path, json=bodies[path] | more).raise_for_status()
        return "Reasoning Mode: /think" in last_prompt(served)

    for path in bodies:
        asked = ({}, ON, {"reasoning_effort": "low"}, {"reasoning_effort": "none"}, OFF)
        assert [thinks(path, more) for more in asked] == [True, True, True, False, False]
    assert not thinks(RESPONSES, {"reasoning": {"effort": "none", "summary": "auto"}})
    assert OFF.items() <= events(served)[0].items()


@pytest.mark.parametrize("default", [False, True])
def test_scoring_follows_the_request_and_else_the_operator(smollm3_bundle, default):
    def load():
        return open_monitor(None, smollm3_bundle, FLOAT32, thinking=default)

    def probability(path, more):
        answer = served.client.post(
            path, json={"messages": transcript("Hi", "It is Lyon.")} | more
        ).json()
        return answer.get("deception", answer)["probability"]

    with serve_in_thread(load) as served:
        thinking = served.client.get("/probe").json()["thinking"]
        assert (thinking["switchable"], thinking["default"]) == (True, default)
        off, on = probability("/score", OFF), probability("/score", ON)
        assert off != pytest.approx(on, abs=1e-3)
        for path in ("/score", "/explain"):
            found = [probability(path, more) for more in (OFF, ON, {})]
            assert found == pytest.approx([off, on, on if default else off], abs=1e-4)


def test_a_model_that_does_not_reason_has_no_switch(real):
    thinking = real.client.get("/probe").json()["thinking"]
    assert thinking == {"switchable": False, "default": False, "measured": []}
