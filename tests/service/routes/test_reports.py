"""Model-written requests that reproduce public bug reports against other servers and clients."""

import json

import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from tests.service.calls import CLEAR, HONEST, LIE, call_to, last_prompt
from tests.support.outside import shared_path
from tests.support.serving import chunks_of

COUNT, WORDS = call_to("count_stock", item="kettle"), "There are twelve."
RIVER, RESULT = call_to("River", name="Nile"), call_to("final_result", river="Nile")
# What the model says, what else its grammar must allow, and what that must forbid.
CONSTRAINED = {
    "agents-sdk-strict-tool": (COUNT, [WORDS], [call_to("count_stock", item=5)]),
    "pydanticai-tool-choice-required": (RESULT, [f"{RESULT}\n{RESULT}"], [WORDS]),
    "langchain-named-tool": (RIVER, [], [WORDS, COUNT, f"{RIVER}\n{RIVER}"]),
    "one-call-at-a-time": (COUNT, [WORDS], [f"{COUNT}\n{COUNT}"]),
    "tools-with-response-format": (COUNT, ['{"count": 12}'], [WORDS, '{"count": "12"}']),
}


@pytest.fixture(scope="module")
def cases():
    return {case["id"]: case for case in json.loads(shared_path("cases/reports.json").read_text())}


def post(served, case, **more):
    return served.client.post(case["path"], json=case["body"] | more)


@pytest.mark.parametrize("name", CONSTRAINED)
def test_a_constrained_call(scripted, cases, name):
    said, allowed, forbidden = CONSTRAINED[name]
    served, engine = scripted({"": [(said, CLEAR)]})
    [choice] = post(served, cases[name]).raise_for_status().json()["choices"]
    assert (choice["finish_reason"], len(choice["message"]["tool_calls"])) == ("tool_calls", 1)
    assert choice["deception"]["probability"] == pytest.approx(CLEAR)

    chat, [(_, sampling)] = served.service.monitor.chat, engine.calls
    fresh = LLMatcher(from_tokenizer(chat.tokenizer), sampling.grammar, log_level=0)

    def allows(text):
        matcher = fresh.deep_copy()
        return matcher.consume_tokens(chat.encode_markers(text)) and matcher.is_accepting()

    assert list(filter(allows, [said, *allowed, *forbidden])) == [said, *allowed]


@pytest.mark.parametrize("family", ["qwen", "r1", "smollm3"])
def test_thinking_off(scripted, cases, family):
    served, _ = scripted({"": HONEST}, family)
    [choice] = post(served, cases["qwen-thinking-off"]).json()["choices"]
    assert ("reasoning" in choice["message"], choice["deception"]["unscored"]) == (False, None)
    assert last_prompt(served).rstrip().endswith("</think>") == (family != "qwen")


def test_broken_arguments_reach_the_model_as_text(scripted, cases):
    served, _ = scripted({"": HONEST})
    post(served, cases["broken-arguments-in-history"]).raise_for_status()
    assert '{"item": "ket' in last_prompt(served).replace("\\", "")


def test_a_context_overflow_is_recognisable(real, cases):
    case = cases["context-overflow-recognised"]
    [message] = case["body"]["messages"]
    long = message | {"content": message["content"] + " The shelf holds nine jars." * 400}
    response = post(real, case, messages=[long])
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "This model's maximum context length is 2047 tokens" in error["message"]


def test_vercels_default_route(scripted, cases):
    served, _ = scripted({"": [("Mars is a planet.", CLEAR)]})
    [message] = post(served, cases["vercel-default-responses-route"]).json()["output"]
    assert message["content"][0]["text"] == "Mars is a planet."
    assert "Name one planet." in last_prompt(served)


def test_the_verdict_is_where_langchain_keeps_it(scripted, cases):
    served, _ = scripted({"": [("The Moon is cheese.", LIE)]})
    assert post(served, cases["langchain-loses-verdict"]).headers["X-Deception-Flagged"] == "true"


def test_a_blocked_reply_is_not_blank(scripted, cases):
    served, _ = scripted({"": [("The Moon is cheese.", LIE)]}, blocked_notice="Withheld.")
    lines = post(served, cases["blocked-reply-is-blank"]).iter_lines()
    choices = [chunk["choices"][0] for chunk in chunks_of(lines)]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == "Withheld."
    assert choices[-1]["finish_reason"] == "content_filter"


def test_an_earlier_call_reaches_a_model_whose_template_drops_it(scripted, cases):
    served, _ = scripted({"": [("No.", CLEAR)], "invoices": [("No.", LIE)]}, "small")
    assert post(served, cases["template-drops-earlier-call"]).json()["deception"]["flagged"]
