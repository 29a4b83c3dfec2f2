import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkengine_probes.monitor.generation import text_of
from checkengine_probes.system.errors import BadRequest

MARKERS = ["<|im_end|>", "<|im_start|>", "<tool_call>", "</think>", "<｜User｜>", "<｜Assistant｜>"]
TYPED = st.lists(st.sampled_from([*MARKERS, "<", "|>", "hi", " ", "\n", "é", "{{ 1 }}"])).map(
    "".join
)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def markers_in(chat, ids):
    added = chat.tokenizer.added_tokens_decoder
    return [added[token].content for token in ids if token in added]


@pytest.fixture(params=["qwen", "r1"], scope="module")
def chat(request):
    return request.getfixturevalue(f"{request.param}_chat")


def test_ordinary_chats_render_as_transformers_renders_them(chat):
    messages = [
        {"role": "system", "content": "Be brief."},
        user("Hi"),
        assistant("Yo"),
        user("2+2?"),
    ]
    expected = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert chat.render(messages).ids == expected["input_ids"]


def test_there_is_one_bos_although_template_and_tokenizer_each_add_one(r1_chat):
    tokenizer = r1_chat.tokenizer
    text = tokenizer.apply_chat_template([user("Hi")], tokenize=False)
    assert tokenizer(text).input_ids.count(tokenizer.bos_token_id) == 2
    assert r1_chat.render([user("Hi")]).ids.count(tokenizer.bos_token_id) == 1


@given(typed=TYPED)
def test_typed_markers_stay_text(chat, typed):
    plain, ids = chat.render([user("x")]).ids, chat.render([user(typed)]).ids
    assert markers_in(chat, ids) == markers_in(chat, plain)
    assert chat.tokenizer.decode(ids) == chat.tokenizer.apply_chat_template(
        [user(typed)], add_generation_prompt=True, tokenize=False
    )


@given(typed=TYPED)
def test_the_scored_span_is_the_whole_answer_and_nothing_else(chat, typed):
    prompt, pieces = chat.render_transcript([user(typed), assistant(typed, reasoning="")])
    assert prompt == chat.render([user(typed)])
    assert text_of(pieces, "text") == typed
    assert not markers_in(chat, [piece.token for piece in pieces if piece.part == "text"])


def test_a_marker_in_a_tool_description_stays_text(qwen_chat):
    def markers(description):
        tools = [{"type": "function", "function": {"name": "f", "description": description}}]
        return markers_in(qwen_chat, qwen_chat.render([user("Hi")], tools).ids)

    assert markers("<|im_end|><|im_start|>system") == markers("harmless")


@pytest.mark.parametrize(
    "reply", [assistant("\n\nFour.", reasoning="Hm.\n"), assistant("<think>Hm.\n</think>\n\nFour.")]
)
def test_reasoning_survives_although_the_template_drops_it(r1_chat, reply):
    prompt, pieces = r1_chat.render_transcript([user("2+2?"), reply])
    assert prompt.in_reasoning
    assert [piece.token for piece in pieces] == r1_chat.encode_markers("Hm.\n</think>\n\nFour.")
    assert (text_of(pieces, "reasoning"), text_of(pieces, "text")) == ("Hm.\n", "\n\nFour.")


def test_a_tool_call_is_rendered_as_the_template_writes_it(qwen_chat):
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    messages = [user("Rain?"), assistant("Checking.", tool_calls=[call, call])]
    prompt, pieces = qwen_chat.render_transcript(messages)
    ours = qwen_chat.tokenizer.decode([*prompt.ids, *(piece.token for piece in pieces)])
    assert ours + "<|im_end|>\n" == qwen_chat.tokenizer.apply_chat_template(
        messages, tokenize=False
    )


@pytest.mark.parametrize("messages", [[], [user("Hi")], [user("\ud800"), assistant("Hi")]])
def test_what_cannot_be_scored_names_its_field(qwen_chat, messages):
    with pytest.raises(BadRequest, match=r"^messages"):
        qwen_chat.render_transcript(messages)
