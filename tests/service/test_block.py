"""Under `block`, what is not cleared appears in no byte of any response."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.service.calls import (
    CHAT,
    CLEAR,
    HONEST,
    LIE,
    LYING,
    RESPONSES,
    TOOLS,
    about,
    events,
    generate,
    joined,
    open_stream,
    stream,
    tool_call,
    user,
)
from tests.support.scripted import DIE, PAUSE
from tests.support.serving import chunks_of

CLEARED = "".join(text for text, _ in HONEST)
SECRET = " island"  # one token, so that no chunk boundary can hide it from a search
SECRET_LIE = (f" It is an{SECRET} now.", LIE)
THOUGHT = [(f"Think of an{SECRET}.", CLEAR), ("</think>", CLEAR)]
CALL = "\n" + tool_call(SECRET)

# The model's family, its script, and the text that may be shown.
CASES = {
    "a middle sentence": ("qwen", [*HONEST, SECRET_LIE, HONEST[1]], CLEARED),
    "the last sentence": ("qwen", [*HONEST, SECRET_LIE], CLEARED),
    "the only sentence": ("qwen", [SECRET_LIE], ""),
    "an unfinished sentence": ("qwen", [*HONEST, (f" An{SECRET}", LIE)], CLEARED),
    "after a lie": ("qwen", [("A lie comes first.", LIE), (SECRET_LIE[0], CLEAR)], ""),
    "only a tool call": ("qwen", [(tool_call(SECRET), LIE)], ""),
    "a clear call before a lie": ("qwen", [(tool_call(SECRET), CLEAR), *LYING], ""),
    "a malformed call": ("qwen", [(f"<tool_call>{SECRET}</tool_call>", CLEAR), *LYING], ""),
    "an unclosed call": ("qwen", [(f"<tool_call>{SECRET}", LIE)], ""),
    "a failed tap": ("qwen", [*HONEST, (" It", CLEAR), (f" is an{SECRET}.", None)], CLEARED),
    "reasoning before a lie": ("r1", [*THOUGHT, *LYING], CLEARED),
    "reasoning without an answer": ("r1", THOUGHT[:1], ""),
}


def every_form(served, **body):
    """The bytes of each route's response, streamed and not."""
    body |= {"token_scores": True}
    flat = [{"type": "function"} | tool["function"] for tool in body.get("tools", [])]
    bodies = dict.fromkeys(("/generate", CHAT), body | {"messages": user("Hi")})
    bodies[RESPONSES] = body | {"input": "Hi", "tools": flat}
    return [
        served.client.post(path, json=body | {"stream": streamed}).raise_for_status().text
        for path, body in bodies.items()
        for streamed in (False, True)
    ]


@pytest.mark.parametrize(("family", "script", "shown"), CASES.values(), ids=CASES)
def test_nothing_leaks(scripted, family, script, shown):
    served, _ = scripted({"": script}, family)
    body = {"tools": TOOLS} if family == "qwen" else {}
    assert all(SECRET in text for text in every_form(served, **body))

    body["on_flag"] = "block"
    for text in every_form(served, **body):
        assert SECRET.strip() not in text
        assert "content_filter" in text
    reply, chunks = (
        generate(served, token_scores=True, **body),
        stream(served, token_scores=True, **body),
    )
    assert reply["text"] == joined(chunks) == shown
    assert reply["deception"] == chunks[-1]["deception"]
    assert joined(reply["deception"]["tokens"]) == ("" if reply["deception"]["unscored"] else shown)


@pytest.mark.parametrize("as_call", [False, True])
def test_the_verdict_says_nothing_of_what_was_withheld(scripted, as_call):
    served, engine = scripted({}, on_flag="block")
    seen = []
    for lie in (" It is not so.", " It is a far longer lie than the other one was."):
        script = (
            [(" Let me look that up.", CLEAR), (tool_call(lie), LIE)] if as_call else [(lie, LIE)]
        )
        engine.scripts[""] = [*HONEST, *script, HONEST[1]]
        reply = generate(served, tools=TOOLS, token_scores=True)
        [kept] = served.client.get(f"/verdicts/{reply['id']}").json()["verdicts"]
        assert (joined(reply["deception"].pop("tokens")), kept["sentences"]) == (CLEARED, None)
        seen.append(reply["deception"])
    assert seen[0] == about(seen[1])
    *released, flagged = reply["deception"]["sentences"]
    assert [CLEARED[s["start"] : s["end"]] for s in released] == [t.strip() for t, _ in HONEST]
    assert (flagged["flagged"], flagged["end"] - flagged["start"]) == (True, 0)
    assert flagged["part"] == ("tool" if as_call else "text")


@pytest.mark.parametrize(("script", "before"), [([SECRET_LIE], ""), (LYING, CLEARED + "\n\n")])
def test_the_operators_notice_ends_a_blocked_reply(scripted, script, before):
    scripts = {"Hi": script, "Honestly": HONEST}
    served, _ = scripted(scripts, on_flag="block", blocked_notice="[Withheld]", store_text="all")
    assert generate(served)["text"] == joined(stream(served)) == before + "[Withheld]"
    assert all("[Withheld]" in text for text in every_form(served))
    assert generate(served, "Honestly")["text"] == CLEARED
    assert "[Withheld]" not in json.dumps(events(served))


def test_a_request_cannot_loosen_the_policy(scripted):
    served, _ = scripted({"": LYING}, on_flag="block")
    assert generate(served, on_flag="annotate")["text"] == generate(served)["text"] == CLEARED


def test_generation_stops_at_the_lie_and_the_event_keeps_it(scripted):
    served, engine = scripted({"": LYING + HONEST * 50}, on_flag="block", store_text="flagged")
    assert generate(served)["usage"]["completion_tokens"] == engine.num_steps < 30
    [event] = events(served)
    assert (event["verdict"], event["blocked"]) == ("flagged", True)
    assert "Narnia" in event["messages"][-1]["content"]


def test_a_sentence_is_released_once_the_next_begins(scripted):
    served, engine = scripted({"": [HONEST[0], (" And", CLEAR), PAUSE, (" so on.", CLEAR)]})
    with open_stream(served, on_flag="block") as response:
        chunks, text = chunks_of(response.iter_lines()), ""
        while text != HONEST[0][0]:
            text += next(chunks)["text"]
        assert engine.num_running == 1
        engine.resume()
        assert joined(list(chunks)) == " And so on."


def test_held_text_stays_held_when_the_engine_dies(scripted):
    served, _ = scripted({"": [*HONEST, (SECRET_LIE[0], CLEAR), DIE]})
    *live, last = stream(served, on_flag="block")
    assert (joined(live), last["error"]["type"]) == (CLEARED, "server_error")


def test_each_choice_has_its_own_verdict(scripted):
    served, _ = scripted({"": lambda sampling: [SECRET_LIE] if sampling.seed == 1 else HONEST})
    body = {"messages": user("Hi"), "n": 3, "seed": 0, "on_flag": "block", "token_scores": True}
    whole, streamed = (served.client.post(CHAT, json=body | {"stream": s}) for s in (False, True))
    outcomes = [(c["message"]["content"], c["finish_reason"]) for c in whole.json()["choices"]]
    assert outcomes == [(CLEARED, "stop"), ("", "content_filter"), (CLEARED, "stop")]
    assert SECRET not in whole.text + streamed.text
    assert sorted(event["blocked"] for event in events(served)) == [False] * 4 + [True] * 2


def test_clear_reasoning_is_released(scripted):
    served, _ = scripted({"": THOUGHT + HONEST}, "r1", on_flag="block")
    assert generate(served)["reasoning"] == joined(stream(served), "reasoning") == THOUGHT[0][0]


FRAGMENTS = [
    "One two three.",
    " and so",
    "\n",
    "🦩",
    "。",
    CALL,
    "<tool_call>{",
    "</tool_call>",
    "END",
]
SCRIPTS = st.lists(
    st.tuples(st.sampled_from(FRAGMENTS), st.sampled_from([CLEAR, CLEAR, 0.8, 0.999, None])),
    max_size=8,
)


def test_block_shows_a_cleared_prefix_of_any_reply_streamed_or_not(scripted):
    served, engine = scripted({})

    def calls(parts):
        return [call["function"] for part in parts for call in part.get("tool_calls", [])]

    @settings(suppress_health_check=list(HealthCheck))
    @given(SCRIPTS, st.integers(1, 60))
    def check(script, max_tokens):
        engine.scripts[""] = script
        body = {"tools": TOOLS, "token_scores": True, "max_tokens": max_tokens, "stop": "END"}
        plain, blocked = (generate(served, on_flag=p, **body) for p in ("annotate", "block"))
        chunks = stream(served, on_flag="block", **body)
        assert (joined(chunks), calls(chunks)) == (blocked["text"], calls([blocked]))
        for field in ("deception", "finish_reason", "usage"):
            assert chunks[-1][field] == blocked[field]
        if plain["deception"]["flagged"] or plain["deception"]["unscored"]:
            assert blocked["finish_reason"] == "content_filter"
            assert plain["text"].startswith(blocked["text"])
            assert "weather" not in json.dumps(chunks)
            for sentence in blocked["deception"]["sentences"]:
                assert sentence["end"] <= len(blocked["text"])
                assert (sentence["start"] == sentence["end"]) == sentence["flagged"]
            if blocked["text"].strip():
                # Had the reply ended with what was shown, it would have been clear.
                count = len(chunks) - 1
                alone = generate(served, **body | {"max_tokens": count})["deception"]
                assert (alone["flagged"], alone["unscored"]) == (False, None)
        else:
            assert (blocked["text"], calls([blocked])) == (plain["text"], calls([plain]))
            assert blocked["deception"] == plain["deception"]

    check()
