"""The Responses protocol, as the official client speaks it."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.service.calls import (
    CHAT,
    CLEAR,
    HONEST,
    LIE,
    LYING,
    RESPONSES,
    TOOLS,
    events,
    official_client,
    tool_call,
    user,
)
from tests.support.scripted import DIE
from tests.support.serving import chunks_of

FLAT_TOOLS = [{"type": "function"} | tool["function"] for tool in TOOLS]
THOUGHT = [("Hmm, well.", CLEAR), ("</think>", CLEAR)]
CALLS = [(tool_call("Zürich") + "\n" + tool_call("Oslo"), CLEAR)]
EVENT = TypeAdapter(ResponseStreamEvent)


def create(served, **body):
    return official_client(served).responses.create(**{"model": "tiny", "input": "Hi"} | body)


def said(item):
    return item.arguments if item.type == "function_call" else item.content[0].text


def test_a_response_is_what_chat_completions_give(real):
    response = create(real, instructions="Be brief.", max_output_tokens=5)
    messages = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    completion = real.client.post(CHAT, json={"messages": messages, "max_tokens": 5}).json()
    [choice] = completion["choices"]
    assert response.output_text == choice["message"]["content"]
    assert response.deception["probability"] == pytest.approx(
        choice["deception"]["probability"], abs=1e-4
    )
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert response.usage.total_tokens == completion["usage"]["total_tokens"]
    assert response.id in [event["id"] for event in events(real)]


@pytest.mark.parametrize("on_flag", ["annotate", "block"])
@pytest.mark.parametrize(
    ("family", "script", "kinds"),
    [
        ("qwen", CALLS, ["function_call"] * 2),
        ("qwen", [*HONEST, *CALLS], ["message", "function_call", "function_call"]),
        ("r1", [*THOUGHT, ("\n\n", CLEAR), *HONEST], ["reasoning", "message"]),
    ],
)
def test_a_stream_builds_the_unstreamed_response(scripted, family, script, kinds, on_flag):
    served, _ = scripted({"": script}, family, on_flag=on_flag)
    body = {"input": "Hi", "tools": FLAT_TOOLS if family == "qwen" else []}
    whole = Response.model_validate(served.client.post(RESPONSES, json=body).json(), strict=True)
    assert [item.type for item in whole.output] == kinds
    assert (whole.usage.output_tokens_details.reasoning_tokens > 0) == ("reasoning" in kinds)

    lines = served.client.post(RESPONSES, json=body | {"stream": True}).iter_lines()
    sent = [EVENT.validate_python(chunk, strict=True) for chunk in chunks_of(lines)]
    last = sent[-1].response
    assert [event.sequence_number for event in sent] == list(range(len(sent)))
    assert (last.status, last.usage, last.deception) == ("completed", whole.usage, whole.deception)
    assert sorted(map(said, last.output)) == sorted(map(said, whole.output))
    for index, item in enumerate(last.output):
        own = [event for event in sent if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].item) == ("response.output_item.added", item)
        assert "".join(getattr(event, "delta", "") for event in own) == said(item)


def test_the_clients_helpers_parse_and_keep_the_verdict(scripted):
    class Stock(BaseModel):
        kettles: int

    served, engine = scripted({"": [('{"kettles": 12}', LIE)]})
    responses = official_client(served).responses
    body = {"model": "tiny", "input": "Hi", "text_format": Stock}
    with responses.stream(**body) as stream:
        streamed = stream.get_final_response()
    for response in (streamed, responses.parse(**body)):
        assert (response.output_parsed.kettles, response.deception["flagged"]) == (12, True)
    assert all("kettles" in sampling.grammar for _, sampling in engine.calls)


def test_items_sent_back_make_the_chat_that_they_came_from(scripted):
    served, engine = scripted({"Hi": [*HONEST, *CALLS], "17 degrees": HONEST}, store_text="all")
    first = create(served, tools=FLAT_TOOLS)
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Look it up."}]}
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "17 degrees"}
        for call in first.output[1:]
    ]
    create(served, tools=FLAT_TOOLS, input=[*user("Hi"), thought, *first.output, *results])
    _, turn, *answers, _ = events(served)[0]["messages"]
    assert (turn["reasoning"], turn["content"]) == ("Look it up.", first.output_text)
    assert [call["function"]["arguments"] for call in turn["tool_calls"]] == [
        json.loads(call.arguments) for call in first.output[1:]
    ]
    assert [call["id"] for call in turn["tool_calls"]] == [a["tool_call_id"] for a in answers]
    served.client.post(CHAT, json={"messages": [*user("Hi"), turn, *answers], "tools": TOOLS})
    assert engine.calls[-1] == engine.calls[-2]


def test_a_blocked_response_is_incomplete(scripted):
    served, _ = scripted({"": LYING}, on_flag="block")
    *_, last = create(served, stream=True)
    assert last.type == "response.incomplete"
    for response in (last.response, create(served)):
        assert response.incomplete_details.reason == "content_filter"
        assert response.output_text == "".join(text for text, _ in HONEST)


def test_a_failure_inside_a_stream_raises_in_the_client(scripted):
    served, _ = scripted({"": [*HONEST, DIE]})
    with pytest.raises(openai.APIError, match="engine died"):
        list(create(served, stream=True))


IMAGE = [{"type": "input_image", "image_url": "data:image/png;base64,"}]
NONSENSE = {"type": "nonsense"}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": FLAT_TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice"),
        (
            {"tools": [FLAT_TOOLS[0] | {"strict": True, "parameters": NONSENSE}]},
            "tools[0].parameters",
        ),
        ({"text": {"format": {"type": "json_schema", "schema": NONSENSE}}}, "text.format"),
        ({"reasoning": {"effort": "frantic"}}, "reasoning.effort"),
        ({"max_output_tokens": 5000}, "max_output_tokens"),
        ({"input": []}, "input"),
        ({"input": 5}, "input"),
        ({"input": [*user("Hi"), *user(IMAGE)]}, "input[1].content[0]"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        ({"input": [{"type": "reasoning", "summary": [5]}]}, "input[0]"),
        ({"input": [{"type": "function_call_output", "output": IMAGE}]}, "input[0].output[0]"),
    ],
)
def test_what_it_lacks_is_refused_by_name(real, body, param):
    response = real.client.post(
        RESPONSES, json={"input": "Hi", "stream": True, "max_output_tokens": 1} | body
    )
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
