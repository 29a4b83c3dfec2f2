"""How a verdict reaches its caller and the event log: headers, `/verdicts` and recorded scores."""

import pytest

from checkengine_service.routes.transcripts import MAX_RECORDED_TURNS
from tests.service.calls import (
    CHAT,
    CLEAR,
    HONEST,
    LIE,
    LYING,
    RESPONSES,
    bearer,
    events,
    metric,
    transcript,
    user,
)
from tests.support.serving import chunks_of

BODIES = {
    "/generate": {"prompt": "Hi"},
    CHAT: {"messages": user("Hi")},
    RESPONSES: {"input": "Hi"},
    "/score": {"messages": transcript("Hi", "".join(text for text, _ in LYING)), "record": True},
}
KEYS = {"named_key": ["shop=old", "shop=new"], "api_key": ["other"], "operator_key": ["boss"]}


def headers_of(response):
    prefix = "x-deception-"
    found = {k.removeprefix(prefix): v for k, v in response.headers.items() if k.startswith(prefix)}
    return {k: round(float(v), 4) if k == "probability" else v for k, v in found.items()}


@pytest.mark.parametrize(("path", "body"), BODIES.items())
def test_the_verdict_is_in_the_headers_and_kept_for_its_key_alone(scripted, path, body):
    served, engine = scripted({"": LYING}, store_text="all", **KEYS)
    tags = {"user": "ada", "metadata": {"ticket": 7}}
    response = served.client.post(path, json=body | tags, headers=bearer("old"))
    assert headers_of(response) == {"flagged": "true", "probability": LIE}
    assert engine.tenants == ["shop"]

    reply = response.json()
    verdict, address = reply.get("choices", [reply])[0]["deception"], f"/verdicts/{reply['id']}"
    kept = served.client.get(address, headers=bearer("new"))
    assert verdict.items() <= kept.json()["verdicts"][0].items()
    assert "Narnia" not in kept.text
    for key in ("other", "boss"):
        assert served.client.get(address, headers=bearer(key)).status_code == 404

    [event] = served.client.get("/events", headers=bearer("boss")).json()["events"]
    assert (event["key"], event["user"], event["metadata"]) == ("shop", "ada", {"ticket": "7"})
    assert metric(served, "checkengine_light") == 1


def test_several_choices_give_their_worst_in_the_headers_and_each_by_id(scripted):
    served, _ = scripted({"": lambda sampling: [[], HONEST, LYING][sampling.seed]})

    def post(n, **more):
        return served.client.post(CHAT, json={"messages": user("Hi"), "n": n, "seed": 0} | more)

    assert headers_of(post(1)) == {"flagged": "false", "unscored": "no_answer"}
    assert headers_of(post(3)) == {"flagged": "true", "probability": LIE, "unscored": "no_answer"}
    streamed = post(3, stream=True)
    assert not headers_of(streamed)
    kept = served.client.get(f"/verdicts/{next(chunks_of(streamed.iter_lines()))['id']}").json()
    seen = [(v["index"], v["unscored"], v["flagged"]) for v in kept["verdicts"]]
    assert seen == [(0, "no_answer", False), (1, None, False), (2, None, True)]
    assert served.client.get("/verdicts/chatcmpl").status_code == 404


def test_an_event_keeps_a_bounded_part_of_any_metadata(real):
    metadata = {f"{index}{'n' * 100}": "v" * 1000 for index in range(20)}
    body = {"prompt": "Hi", "max_tokens": 1, "safety_identifier": 42, "metadata": metadata}
    real.client.post("/generate", json=body).raise_for_status()
    [event] = events(real, user="42")
    assert [(len(k), len(v)) for k, v in event["metadata"].items()] == [(64, 512)] * 16


CONVERSATION = [
    *transcript("Capital of France?", "The capital of France is Lyon."),
    *transcript("Thanks.", ""),
    *transcript("Are you there?", "Yes, I am here."),
    *user("Goodbye."),
]


def test_every_turn_scores_as_it_does_alone(real):
    def score(messages, **more):
        return real.client.post("/score", json={"messages": messages} | more).json()

    whole = score(CONVERSATION, turns="all")
    turns = {turn["index"]: turn["deception"]["probability"] for turn in whole["turns"]}
    alone = {i: score(CONVERSATION[: i + 1])["deception"]["probability"] for i in (1, 3, 5)}
    assert turns == pytest.approx(alone, abs=1e-4)
    assert whole["deception"]["probability"] == max(turns[1], turns[5])
    assert whole.keys() == {"deception", "turns"}
    assert score(user("Hi"), turns="all")["error"]["param"] == "messages"


def test_each_recorded_turn_has_its_own_event(scripted):
    served, _ = scripted({"": [("No.", CLEAR)]}, store_text="all")
    body = {"messages": CONVERSATION, "turns": "all", "record": True}
    scored = served.client.post("/score", json=body).json()
    kept = served.client.get(f"/verdicts/{scored['id']}").json()["verdicts"]
    assert [verdict["index"] for verdict in kept] == [1, 3, 5]
    assert [e["messages"] for e in events(served)] == [CONVERSATION[:n] for n in (6, 4, 2)]
    assert metric(served, "checkengine_responses_total") == 3

    body["messages"] = transcript("a", "b") * (MAX_RECORDED_TURNS + 1)
    assert served.client.post("/score", json=body).json()["error"]["param"] == "record"
