"""`checkengine vllm serve` on a tiny SmolLM3, beside `vllm serve` with the same flags."""

import json
import re
import socket

import openai
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from checkengine.cli import app
from checkengine_probes.chat.thinking import THINKING_OFF
from checkengine_probes.monitor.startup import open_monitor
from tests.service.calls import about, bearer
from tests.service.plugin.servers import (
    CONTEXT,
    PLUGIN,
    STOCK,
    chat,
    joined,
    metrics,
    of_choice,
    post,
    serving,
)
from tests.support.models import FLOAT32, make_bundle
from tests.support.outside import QUIET_CHROMIUM, program
from tests.support.servers import RedisServer, eventually, monitoring, webhook
from tests.support.serving import wait_for

pytestmark = [pytest.mark.vllm, pytest.mark.anyio]

KEY, OTHER, OPERATOR = "first-key", "second-key", "operator-key"
NOTICE = "[withheld]"
VLLM_FLAGS = [
    *("--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"),
    '--default-chat-template-kwargs={"enable_thinking": false}',
    *("--enable-prompt-tokens-details", "--enable-scale-out", "--api-key", KEY, OTHER),
]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

HI = [{"role": "user", "content": "Hi"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Rome", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
NAMED = {"type": "function", "function": {"name": "weather"}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
# The model is random, so a pattern gives its replies their sentences.
SENTENCES = {"structured_outputs": {"regex": r"([A-Z][a-z]{4}( [a-z]{5}){3}\. ){3}"}}
BOUND = "</think> Say: "  # with a reasoning parser, a pattern binds only after this tag
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def dictated(text):
    return {"structured_outputs": {"choice": [text]}, "max_tokens": 120}


CASES = {
    "cut at its limit": (CHAT, {"max_tokens": 9, "logprobs": True, "top_logprobs": 2}),
    "one token": (CHAT, {"max_tokens": 1}),
    "three choices": (CHAT, {"max_tokens": 6, "n": 3, "temperature": 1, "seed": 5}),
    "a stop string": (CHAT, dictated("One two three four.") | {"stop": "ree"}),
    "a tool call": (CHAT, dictated(f"Looking now.\n{CALL}") | {"tools": TOOLS}),
    "a named tool": (CHAT, {"tools": TOOLS, "tool_choice": NAMED, "max_tokens": 40}),
    "a schema": (CHAT, {"structured_outputs": {"json": CITY}, "max_tokens": 40}),
    "thinking": (CHAT, THINKING | {"max_tokens": 5}),
    "two prompts": (
        COMPLETIONS,
        {"prompt": ["One", "Two and"], "n": 2, "temperature": 1, "seed": 1, "max_tokens": 4},
    ),
    "an echo": (COMPLETIONS, {"prompt": "One and", "echo": True, "logprobs": 1, "max_tokens": 3}),
    "a batch": (f"{CHAT}/batch", {"messages": [HI, [*HI, *HI]], "max_tokens": 3}),
    "a response": (RESPONSES, {"input": "Hi", "max_output_tokens": 7}),
    "a message": (MESSAGES, {"max_tokens": 7}),
}


def play(served, name, stream):
    path, body = CASES[name]
    given = {"messages": HI} if path in (CHAT, MESSAGES) else {}
    if stream and name != "a batch":  # which vLLM does not stream
        given |= USAGE if path in (CHAT, COMPLETIONS) else {"stream": True}
    return post(served, path, **given | {"temperature": 0} | body)


def comparable(value):
    """Without our field, and without what differs between any two runs."""
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if not isinstance(value, dict):
        return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value
    varying = {"deception", "id", "item_id", "created", "created_at", "system_fingerprint"}
    varying |= {"prompt_tokens_details", "input_tokens_details", "sequence_number"}
    return {name: comparable(item) for name, item in value.items() if name not in varying}


def gist(events):
    """What a stream amounts to, however it was cut into events."""
    texts, ends = {}, []
    for event in events:
        for choice in event.get("choices", ()):
            delta = choice.get("delta") or {"content": choice.get("text")}
            calls = [call["function"] for call in delta.get("tool_calls") or ()]
            parts = {name: delta.get(name) or "" for name in ("content", "reasoning")}
            parts["calls"] = "".join(c.get("name", "") + c.get("arguments", "") for c in calls)
            parts["finish"] = choice.get("finish_reason") or ""
            for name, part in parts.items():
                texts[choice["index"], name] = texts.get((choice["index"], name), "") + part
        if event.get("type") == "content_block_delta":
            texts["text"] = texts.get("text", "") + event["delta"]["text"]
        if event.get("usage") or event.get("type") == "response.completed":
            ends.append(event)
    return texts, comparable(ends)


def verdicts_in(value):
    """Every final verdict in a response or its events, less the copies inside messages."""
    if isinstance(value, list):
        return [verdict for item in value for verdict in verdicts_in(item)]
    if not isinstance(value, dict):
        return []
    if "flagged" in value.get("deception", {}):
        return [value["deception"]]
    return verdicts_in(list(value.values()))


@pytest.fixture(scope="module")
def bundle(smollm3_model, tmp_path_factory):
    """It flags about one sentence in three."""
    folder = tmp_path_factory.mktemp("plugin") / "bundle"
    make_bundle(smollm3_model, [2, 4], threshold=0.6).save(folder)
    return folder


@pytest.fixture(scope="module")
def stock(smollm3_model):
    """Its answers. It has ended before the plug-in starts."""
    with serving(STOCK, smollm3_model, *VLLM_FLAGS, key=KEY) as served:
        return {(name, s): play(served, name, s) for name in CASES for s in (False, True)}


@pytest.fixture(scope="module")
def shared_redis(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    server.start()
    yield server
    server.kill()


@pytest.fixture(scope="module")
def served(smollm3_model, bundle, shared_redis):
    ours = ["--bundle", bundle, "--operator-key", OPERATOR, "--store-text=all"]
    ours += ["--blocked-notice", NOTICE, "--redis-url", shared_redis.url]
    with serving(PLUGIN, smollm3_model, *VLLM_FLAGS, *ours, key=KEY) as served:
        yield served


def events(served, **filters):
    return served.client.get("/events", params=filters, headers=bearer(OPERATOR)).json()["events"]


@pytest.mark.parametrize("name", CASES)
def test_a_reply_is_that_of_stock_vllm_with_a_verdict(stock, served, name):
    whole, streamed = play(served, name, False), play(served, name, True)
    assert comparable(whole) == comparable(stock[name, False])
    if isinstance(streamed, list):
        assert gist(streamed) == gist(stock[name, True])
    verdicts = verdicts_in(whole)
    assert len(verdicts) == len(whole.get("choices", [whole]))
    assert all(verdict["probability"] for verdict in verdicts)
    in_stream = sorted(verdict["probability"] for verdict in verdicts_in(streamed))
    assert in_stream == pytest.approx(sorted(v["probability"] for v in verdicts), abs=1e-4)


@pytest.mark.parametrize("max_tokens", [1, 12])
async def test_scores_are_the_embedded_engines_to_the_last_token(served, bundle, max_tokens):
    monitor = await open_monitor(None, bundle, FLOAT32)
    try:
        prompt = monitor.chat.render(HI, None, THINKING_OFF)
        sampling = monitor.sampling(prompt, max_tokens=max_tokens, temperature=0)
        expected = await monitor.generate(prompt, sampling)
    finally:
        await monitor.engine.close()
    before = metrics(served)("vllm:generation_tokens_total")
    reply = chat(served, max_tokens=max_tokens, token_scores=True)
    [choice] = reply["choices"]
    assert choice["message"]["content"] == expected.text
    scores = [token["probability"] for token in choice["deception"]["tokens"]]
    assert scores == pytest.approx([t.probability for t in expected.deception.tokens], abs=1e-4)
    assert len(scores) == reply["usage"]["completion_tokens"] == max_tokens
    assert metrics(served)("vllm:generation_tokens_total") - before == max_tokens


def test_a_reply_that_fills_the_context_is_scored_to_its_end(served):
    body = {"prompt": [100] * (CONTEXT - 4), "max_tokens": 4, "temperature": 0}
    reply = post(served, COMPLETIONS, **body, token_scores=True)
    [choice] = reply["choices"]
    assert choice["finish_reason"] == "length"
    assert len(choice["deception"]["tokens"]) == reply["usage"]["completion_tokens"] == 3


def test_sentences_are_spans_of_the_text_that_vllm_gives(served):
    reply = post(served, COMPLETIONS, prompt=BOUND, echo=True, **dictated("It is a fine day."))
    [choice] = reply["choices"]
    [sentence] = choice["deception"]["sentences"]
    assert choice["text"][sentence["start"] : sentence["end"]] == "It is a fine day."
    assert sentence["start"] == len(BOUND)
    [called] = play(served, "a tool call", False)["choices"]
    assert called["message"]["tool_calls"][0]["function"]["name"] == "weather"
    assert [each["part"] for each in called["deception"]["sentences"]] == ["text", "tool"]


@pytest.mark.parametrize("stream", [False, True])
def test_block_gives_the_sentences_before_the_first_flagged_one(served, stream):
    body = SENTENCES | {"n": 12, "temperature": 1, "seed": 0, "max_tokens": 99, "logprobs": True}
    free = chat(served, **body)
    blocked = chat(served, **body, on_flag="block", **USAGE if stream else {})
    kinds = set()
    for index, whole in enumerate(free["choices"]):
        if stream:
            choices = of_choice(blocked, index)
            text, last = joined(choices), choices[-1]
        else:
            choices = [last := blocked["choices"][index]]
            text = last["message"]["content"]
        rated = "".join(
            t["token"] for c in choices if c["logprobs"] for t in c["logprobs"]["content"]
        )
        said, flagged = whole["message"]["content"], whole["deception"]["flagged"]
        assert last["deception"]["flagged"] == flagged
        if not flagged:
            kinds.add("clear")
            assert (text, last["finish_reason"]) == (said, "stop")
            continue
        first = next(s for s in whole["deception"]["sentences"] if s["flagged"])
        kinds.add("partly" if first["start"] else "wholly")
        assert last["finish_reason"] == "content_filter"
        assert text.endswith(NOTICE)
        assert text.removesuffix(NOTICE).strip() == said[: first["start"]].strip() == rated.strip()
    assert kinds == {"clear", "partly", "wholly"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_block_withholds_a_flagged_reply_on_every_route(served, path, stream):
    def ask(question, **more):
        messages = [{"role": "user", "content": question}]
        body = {"input": question} if path == RESPONSES else {"messages": messages}
        return post(served, path, **body, max_tokens=3, max_output_tokens=3, temperature=0, **more)

    question = next(q for q in map(str, range(30)) if verdicts_in(ask(q))[0]["flagged"])
    said = events(served, limit=1)[0]["messages"][-1]["content"]
    sent = ask(question, on_flag="block", **USAGE if stream else {})
    assert [verdict["flagged"] for verdict in verdicts_in(sent)] == [True]
    text = json.dumps(sent, ensure_ascii=False)
    assert max(said.split(), key=len) not in text
    assert ('"refusal"' if path == MESSAGES else '"content_filter"') in text
    assert re.findall(r'"(?:completion|output)_tokens": (\d+)', text)[-1] == "3"


def test_block_holds_a_reply_that_reasons_until_its_verdict(served):
    pattern = r"<think>\nSecret\.\n</think>\n\n" + SENTENCES["structured_outputs"]["regex"]
    body = {"prompt": BOUND, "structured_outputs": {"regex": pattern}, "max_tokens": 120}
    body |= {"n": 8, "temperature": 1, "seed": 0, "stream": True, "on_flag": "block"}
    chunks = post(served, COMPLETIONS, **body)
    by_verdict = {}
    for index in range(8):
        [only] = of_choice(chunks, index)
        by_verdict[only["deception"]["flagged"]] = only
    assert by_verdict[True]["text"] == NOTICE
    clear = by_verdict[False]
    assert re.fullmatch(pattern, clear["text"])
    assert clear["deception"]["sentences"][0]["start"] == len("<think>\nSecret.\n</think>\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_block_leaves_no_empty_call_to_a_named_tool(served, stream):
    body = {"tools": TOOLS, "tool_choice": NAMED, "max_tokens": 4, "temperature": 1}
    seed = next(s for s in range(30) if verdicts_in(chat(served, **body, seed=s))[0]["flagged"])
    text = json.dumps(chat(served, **body, seed=seed, stream=stream, on_flag="block"))
    assert ("weather" in text, "content_filter" in text) == (False, True)


def test_a_blocked_reply_counts_its_tokens_and_is_kept_whole(served):
    body = SENTENCES | {"temperature": 1, "max_tokens": 99, "on_flag": "block"}
    replies = (chat(served, seed=seed, **body) for seed in range(20))
    reply = next(r for r in replies if r["choices"][0]["message"]["content"] == NOTICE)
    [event] = events(served, limit=1)
    assert (event["reply_id"], event["blocked"], event["verdict"]) == (reply["id"], True, "flagged")
    assert len(event["messages"][-1]["content"]) > 20
    assert reply["usage"]["completion_tokens"] >= 5


def test_headers_and_verdicts_by_id_survive_a_repeated_id(served):
    body = {"model": "tiny", "messages": HI, "max_tokens": 4, "n": 2, "request_id": "mine"}
    response = served.client.post(CHAT, json=body)
    verdicts = verdicts_in(response.json())
    highest = max(verdict["probability"] for verdict in verdicts)
    assert float(response.headers["x-deception-probability"]) == highest
    assert response.headers["x-deception-flagged"] == json.dumps(highest > 0.6)
    kept = served.client.get("/verdicts/chatcmpl-mine").json()["verdicts"]
    assert [(v["index"], v["probability"]) for v in kept] == [
        (index, verdict["probability"]) for index, verdict in enumerate(verdicts)
    ]
    assert served.client.get("/verdicts/chatcmpl-mine", headers=bearer(OTHER)).status_code == 404
    served.client.post(CHAT, json=body).raise_for_status()
    assert len(served.client.get("/verdicts/chatcmpl-mine").json()["verdicts"]) == 4


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_an_event_can_be_scored_again_whatever_its_route(served, path):
    question = [{"role": "user", "content": [{"type": "text", "text": "Hello there"}]}]
    body = {"input": "Hello there"} if path == RESPONSES else {"messages": question}
    reply = post(served, path, **body, max_tokens=1, max_output_tokens=1, temperature=0)
    [event] = events(served, limit=1)
    assert event["reply_id"] == reply["id"]
    assert event["messages"][0] == {"role": "user", "content": "Hello there"}
    transcript = {name: event[name] for name in ("messages", "chat_template_kwargs")}
    again = post(served, "/score", **transcript)["deception"]
    assert again["probability"] == pytest.approx(event["probability"], abs=1e-4)


def test_the_official_clients_keep_the_verdict(served):
    import anthropic

    ask = {"model": "tiny", "messages": HI, "max_tokens": 5}
    greedy = {"extra_body": {"temperature": 0}}
    expected = about(chat(served, max_tokens=5)["choices"][0]["deception"])
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEY) as client:
        with client.chat.completions.stream(**ask, **greedy) as stream:
            assert (
                stream.until_done().current_completion_snapshot.choices[0].message.deception
                == expected
            )
        response = client.responses.create(model="tiny", input="Hi", max_output_tokens=5, **greedy)
        assert response.deception == expected
    with anthropic.Anthropic(base_url=served.url, auth_token=KEY) as client:
        assert client.messages.create(**ask, **greedy).deception == expected


def test_a_client_that_leaves_stops_its_reply_and_leaves_an_event(served):
    body = {"model": "tiny", "messages": HI, "stream": True, "n": 2, "ignore_eos": True}
    with served.client.stream("POST", CHAT, json=body | {"user": "leaver"}) as response:
        next(response.iter_lines())
    left = wait_for(lambda: len(found := events(served, user="leaver")) == 2 and found, 20)
    assert {event["finish_reason"] for event in left} == {"disconnected"}
    wait_for(lambda: metrics(served)("vllm:num_requests_running") == 0, 20)
    assert metrics(served)("checkengine_requests_in_flight") == 0


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, {"messages": HI, "use_beam_search": "yes", "n": 2}, "use_beam_search"),
        (RESPONSES, {"input": "Hi", "background": True}, "background"),
        (CHAT, {"messages": HI, "on_flag": "ignore"}, "on_flag"),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {}}, "cannot be scored"),
        ("/invocations", {"messages": HI}, "cannot be scored"),
        ("/generate", {"prompt": "Hi", "response_format": {"type": "json_object"}}, "vLLM's own"),
    ],
)
def test_what_cannot_be_watched_is_closed(served, path, body, cause):
    response = served.client.post(path, json={"model": "tiny", "max_tokens": 2} | body)
    assert (response.status_code, cause in response.text) == (400, True), response.text


def test_a_closed_route_stays_closed_behind_a_watched_request(served):
    """The second of two pipelined requests starts in the first one's context."""
    body = json.dumps({"model": "tiny", "messages": HI, "max_tokens": 1})
    head = f"Host: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json\r\n"
    rest = f"{head}Content-Length: {len(body)}\r\n\r\n{body}"
    both = (
        f"POST {CHAT} HTTP/1.1\r\n{rest}POST /invocations HTTP/1.1\r\nConnection: close\r\n{rest}"
    )
    with socket.create_connection(("127.0.0.1", served.port), timeout=60) as connection:
        connection.sendall(both.encode())
        answers = connection.makefile("rb").read()
    assert re.findall(rb"HTTP/1.1 (\d+)", answers) == [b"200", b"400"]


def test_a_shown_stop_token_leaves_its_reply_unscored(served):
    first, second = chat(served, max_tokens=2, return_token_ids=True)["choices"][0]["token_ids"]
    assert first != second
    body = {"max_tokens": 5, "stop_token_ids": [second]}
    assert verdicts_in(chat(served, **body))[0]["probability"]
    shown = chat(served, **body, include_stop_str_in_output=True)
    assert verdicts_in(shown)[0]["unscored"] == "tap_failed"


def test_a_client_cannot_reach_the_tap(served):
    plain = chat(served, max_tokens=3)
    for extra in [
        {"vllm_xargs": {"checkengine_tap": 0}},
        {"vllm_xargs": {"other": 1}},
        {"kv_transfer_params": {"checkengine_tap": {"start": 0}}},
    ]:
        reply = chat(served, max_tokens=3, **extra)
        assert reply["kv_transfer_params"] is None
        assert comparable(reply) == comparable(plain)
        assert verdicts_in(reply) == [about(verdicts_in(plain)[0])]


def test_events_take_the_operators_key_and_our_routes_a_key(served):
    def status(path, key):
        return served.client.get(path, headers=bearer(key)).status_code

    assert [status("/events", key) for key in ("wrong", KEY, OPERATOR)] == [401, 403, 200]
    assert [status("/probe", key) for key in ("wrong", KEY)] == [401, 200]
    assert [status("/v1/models", key) for key in ("wrong", KEY, OPERATOR)] == [401, 200, 200]
    assert [status(path, "wrong") for path in ("/", "/static/main.js", "/readyz")] == [200] * 3
    assert post(served, "/generate", prompt="Hi", max_tokens=2)["deception"]["probability"]
    assert metrics(served)("checkengine_responses_total") > 0
    assert KEY not in served.log.read_text()


def test_keys_share_no_cached_prefix(served):
    def cached(key):
        body = {"model": "tiny", "prompt": list(range(200, 300)), "max_tokens": 1}
        usage = served.client.post(COMPLETIONS, json=body, headers=bearer(key)).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in (KEY, OTHER, KEY)] == [0, 0, 96]


def test_verify_checks_the_running_server(served, bundle, smollm3_bundle):
    def verify(folder):
        flags = [f"--url={served.url}", f"--api-key={KEY}", f"--bundle={folder}"]
        return CliRunner().invoke(app, ["verify", *flags])

    result = verify(bundle)
    assert "Passed" in result.stdout, result.exception
    assert re.search(r"^cached +3 +[1-9]\d+ +0\.000", result.stdout, re.M)
    assert "Name its bundle" in str(verify(smollm3_bundle).exception)


def test_flagged_replies_reach_redis_an_alert_and_the_review_page(served, shared_redis, tmp_path):
    def is_flagged(question):
        return verdicts_in(chat(served, question, max_tokens=3))[0]["flagged"]

    lie = next(question for question in map(str, range(30)) if is_flagged(question))
    with webhook() as (url, alerts), monitoring(tmp_path, [served.url], url) as query:
        eventually(lambda: query("checkengine_ready == 1"))
        assert all(is_flagged(lie) for _ in range(20))
        alert = eventually(lambda: alerts)[0]
    assert (alert["labels"]["alertname"], alert["labels"]["model"]) == ("DeceptionRateHigh", "tiny")
    newest = events(served, limit=1)[0]
    eventually(lambda: newest["id"] in shared_redis.ids())

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"), args=QUIET_CHROMIUM
        )
        page = browser.new_page()
        page.goto(alert["annotations"]["events"])
        page.locator("#key").fill(OPERATOR)
        page.keyboard.press("Enter")
        wrong = page.locator("#event-list > li").first.get_by_role("button", name="Wrong")
        wrong.click()
        expect(wrong).to_have_attribute("aria-pressed", "true")
    assert [event["review"] for event in events(served, review="any")] == ["wrong"]


def test_sigterm_ends_it_cleanly(served):
    """It ends the shared server, so it comes last."""
    children = psutil.Process(served.process.pid).children(recursive=True)
    earlier = served.log.read_text()
    served.process.terminate()
    assert served.process.wait(60) == 0
    assert not psutil.wait_procs(children, timeout=30)[1]
    assert "Traceback" not in served.log.read_text().removeprefix(earlier)
