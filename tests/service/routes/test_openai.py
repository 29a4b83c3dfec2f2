"""The protocol, as the official client speaks it."""

import json
from functools import partial
from typing import Literal

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from tests.service.calls import (
    CHAT,
    CLEAR,
    HONEST,
    LIE,
    LYING,
    TOOLS,
    about,
    events,
    generate,
    last_prompt,
    official_client,
    tool_call,
    user,
)
from tests.support.scripted import DIE, PAUSE
from tests.support.serving import chunks_of


def create(served, **body):
    body = {"model": "tiny", "messages": user("Hi")} | body
    return official_client(served).chat.completions.create(**body)


def accumulate(served, **body):
    """The completion that the client's own helper builds from the stream."""
    completions = official_client(served).chat.completions
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in completions.create(model="tiny", messages=user("Hi"), stream=True, **body):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def test_a_completion_is_what_generate_gives(real):
    completion, reply = create(real, max_completion_tokens=5), generate(real, max_tokens=5)
    [choice] = completion.choices
    assert (choice.message.role, choice.message.content) == ("assistant", reply["text"])
    assert choice.deception == about(reply["deception"])
    assert completion.usage.total_tokens == sum(reply["usage"].values())


def test_choices_differ_repeat_with_a_seed_and_stream_alike(real):
    body = {"n": 3, "seed": 2**63 - 1, "temperature": 1, "max_tokens": 6}
    whole = create(real, **body)
    *chunks, last = create(real, stream=True, stream_options={"include_usage": True}, **body)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        opening, *scored = (part.deception["probability"] for part in own)
        assert (opening, own[0].delta.content, None in scored) == (None, None, False)
        assert own[-1].finish_reason == choice.finish_reason
        assert own[-1].deception == about(choice.deception)


def test_bodies_pass_the_clients_own_types(scripted):
    served, _ = scripted({"": [*HONEST, (tool_call("Oslo"), CLEAR)]})
    body = {"messages": user("Hi"), "tools": TOOLS, "stream_options": {"include_usage": True}}
    whole = ChatCompletion.model_validate(served.client.post(CHAT, json=body).json(), strict=True)
    lines = served.client.post(CHAT, json=body | {"stream": True}).iter_lines()
    *_, last = [ChatCompletionChunk.model_validate(c, strict=True) for c in chunks_of(lines)]
    assert last.usage == whole.usage
    assert whole.choices[0].message.tool_calls


def test_the_clients_stream_helper_ends_with_the_verdict(scripted):
    served, _ = scripted({"": LYING})
    completions = official_client(served).chat.completions
    with completions.stream(model="tiny", messages=user("Hi")) as stream:
        [joined] = stream.get_final_completion().choices
    message = joined.message
    assert joined.deception["probability"] is None  # and never a first token's 0
    [whole] = create(served).choices
    assert message.deception == whole.message.deception == whole.deception
    assert message.deception["flagged"]
    assert create(served, messages=[*user("Hi"), message, *user("Sure?")]).choices


def test_the_clients_stream_helper_takes_choices_that_begin_out_of_order(scripted):
    def script(sampling):
        return [*[PAUSE] * (sampling.seed < 2), (f"Choice {sampling.seed}.", CLEAR)]

    served, engine = scripted({"": script})
    completions = official_client(served).chat.completions
    with completions.stream(model="tiny", messages=user("Hi"), n=3, seed=0) as stream:
        next(stream)
        engine.resume()
        choices = stream.get_final_completion().choices
    seen = [(choice.index, choice.message.role, choice.message.content) for choice in choices]
    assert seen == [(index, "assistant", f"Choice {index}.") for index in range(3)]


def test_parts_and_the_developer_role_render_as_plain_messages(scripted):
    served, engine = scripted({"": HONEST})
    parts = [{"type": "text", "text": text} for text in ("One", "Two")]
    create(served, messages=[{"role": "developer", "content": "Be brief."}, *user(parts)])
    create(served, messages=[{"role": "system", "content": "Be brief."}, *user("One\nTwo")])
    assert engine.calls[0] == engine.calls[1]


def test_sampling_reaches_the_engine_and_the_rest_is_the_models(scripted):
    served, engine = scripted({"": HONEST})
    given = {"temperature": 0.5, "top_p": 0.7, "presence_penalty": 1, "frequency_penalty": -1}
    [choice] = create(served, stop=" grass", seed=7, extra_body={"top_k": 4}, **given).choices
    assert (choice.message.content, choice.finish_reason) == ("The sky is blue today. The", "stop")
    [(ids, sampling)] = engine.calls
    rest = {"seed": 7, "top_k": 4, "repetition_penalty": 1.3, "max_tokens": 2047 - len(ids)}
    assert (given | rest).items() <= vars(sampling).items()


@pytest.mark.parametrize("on_flag", ["annotate", "block"])
def test_tool_calls_and_their_results(scripted, on_flag):
    calls = [(tool_call("Zürich") + "\n" + tool_call("Oslo"), CLEAR)]
    served, _ = scripted({"Hi": calls, "17 degrees": HONEST}, on_flag=on_flag)
    for completion in (accumulate(served, tools=TOOLS), create(served, tools=TOOLS)):
        [choice] = completion.choices
        made = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        assert [json.loads(call.function.arguments)["city"] for call in made] == ["Zürich", "Oslo"]
        assert made[0].id != made[1].id
    assert choice.deception["probability"] == pytest.approx(CLEAR)

    results = [{"role": "tool", "tool_call_id": call.id, "content": "17 degrees"} for call in made]
    later = create(served, tools=TOOLS, messages=[*user("Hi"), choice.message, *results])
    assert later.choices[0].message.content.startswith("The sky")
    prompt = last_prompt(served)
    assert '"arguments": {"city": "Zürich"}' in prompt
    assert prompt.count("<tool_response>\n17 degrees") == 2

    assert not create(served, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls


@pytest.mark.parametrize("on_flag", ["annotate", "block"])
def test_white_space_around_calls_is_not_parsed_as_the_answer(scripted, on_flag):
    class Weather(BaseModel):
        city: str

    calls = f"\n\n{tool_call('Oslo')}\n{tool_call('Lima')}"
    served, _ = scripted({"": [(calls, CLEAR)]}, on_flag=on_flag)
    completions = official_client(served).chat.completions
    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    body = {"model": "tiny", "messages": user("Hi"), "tools": tools, "response_format": Weather}
    with completions.stream(**body) as stream:
        streamed = stream.get_final_completion()
    for completion in (streamed, completions.parse(**body)):
        message = completion.choices[0].message
        assert (message.content, message.parsed, len(message.tool_calls)) == (None, None, 2)


@pytest.mark.parametrize("text", ["\n", "\n Yes.\n"])
def test_any_other_white_space_is_kept(scripted, text):
    served, _ = scripted({"": [(text, CLEAR)]})
    for completion in (create(served), accumulate(served)):
        assert completion.choices[0].message.content == text


def test_a_call_with_half_a_character_stays_text(scripted):
    served, _ = scripted({"": [(tool_call("\ud83e"), CLEAR)]}, store_text="all")
    message = create(served, tools=TOOLS).choices[0].message
    assert (message.content, message.tool_calls) == (tool_call("\ud83e"), None)


def test_reasoning_has_its_own_field(scripted):
    served, _ = scripted({"": [("Hmm, well.", LIE), ("</think>Yes.", CLEAR)]}, "r1")
    for completion in (create(served), accumulate(served)):
        message = completion.choices[0].message
        assert (message.reasoning, message.reasoning_content) == ("Hmm, well.",) * 2
        assert message.content == "Yes."


def test_a_random_model_is_held_to_its_schemas(real):
    class Weather(BaseModel):
        city: Literal["Oslo", "Lima"]

    parse = partial(
        official_client(real).chat.completions.parse,
        model="tiny",
        messages=user("Hi"),
        max_tokens=99,
    )
    assert isinstance(parse(response_format=Weather).choices[0].message.parsed, Weather)
    tools = [openai.pydantic_function_tool(Weather)]
    [choice] = parse(tools=tools, tool_choice="required", parallel_tool_calls=False).choices
    [call] = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    assert choice.deception["sentences"][-1]["part"] == "tool"


def test_harmless_parameters_change_nothing(real):
    harmless = {
        "user": "u",
        "metadata": {"a": "b"},
        "store": True,
        "prompt_cache_options": {"mode": "implicit"},
        "logprobs": False,
        "logit_bias": {},
        "reasoning_effort": None,
        "response_format": {"type": "text"},
        "tools": [],
        "parallel_tool_calls": False,
        "stop": [""],
        "n": None,
    }
    replies = [create(real, max_tokens=3, **extra) for extra in ({}, harmless)]
    assert replies[0].choices[0].message == replies[1].choices[0].message


NONSENSE = {"name": "answer", "schema": {"type": "nonsense"}}
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"logprobs": True}, "logprobs"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"reasoning_effort": "frantic"}, "reasoning_effort"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": NONSENSE}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "always"}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
            "tool_choice",
        ),
        ({"messages": user(IMAGE)}, "messages[0].content[0]"),
        ({"n": 9}, "n"),
        ({"max_completion_tokens": 5000}, "max_completion_tokens"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_refused_by_name(real, body, param, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        create(real, stream=stream, max_tokens=1, **body)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


def test_models(scripted):
    served, _ = scripted({"": HONEST})
    models = official_client(served).models
    assert [model.id for model in models.list()] == [models.retrieve("tiny").id] == ["tiny"]
    for call in (lambda: models.retrieve("a/b"), lambda: create(served, model="a/b")):
        with pytest.raises(openai.NotFoundError, match="'a/b' is not served") as refusal:
            call()
        assert refusal.value.code == "model_not_found"


def test_the_request_id_is_echoed_and_finds_the_event(real):
    completion = create(real, max_tokens=1, extra_headers={"X-Request-ID": "trace-7"})
    assert completion._request_id == "trace-7"
    assert [event["id"] for event in events(real, request_id="trace-7")] == [completion.id]
    assert real.client.get("/missing").headers["X-Request-ID"]


def test_a_failure_inside_a_stream_raises_in_the_client(scripted):
    served, _ = scripted({"": [*HONEST, DIE]})
    with pytest.raises(openai.APIError, match="engine died"):
        list(create(served, stream=True))
