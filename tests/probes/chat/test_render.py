from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkengine_probes.chat.render import Chat
from checkengine_probes.chat.template import Template
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.monitor.generation import text_of
from checkengine_probes.system.errors import BadRequest
from tests.support.chats import assistant, call, result, system, user
from tests.support.families import FAMILIES, TOOLS, tokenizer_only

MARKERS = ["<|im_end|>", "<|im_start|>", "<tool_call>", "</think>", "<｜User｜>", "<｜Assistant｜>"]
TYPED = st.lists(st.sampled_from([*MARKERS, "<", "|>", "hi", " ", "\n", "é", "{{ 1 }}"])).map(
    "".join
)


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


def test_a_schema_s_key_makes_no_marker_where_the_template_brackets_it(chat_of):
    chat = chat_of("qwen3_coder")

    def num_ends(key):
        tools = [{"type": "function", "function": {"name": "f", "parameters": {key: 1}}}]
        ids = chat.render([user("Hi")], tools).ids
        assert f"<{key}>" in chat.tokenizer.decode(ids)
        return ids.count(chat.marker_ids["<|im_end|>"])

    assert num_ends("|im_end|") == num_ends("title")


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
    calls = [call("weather", {"city": "Oslo"})] * 2
    messages = [user("Rain?"), assistant("Checking.", tool_calls=calls)]
    prompt, pieces = qwen_chat.render_transcript(messages)
    ours = qwen_chat.tokenizer.decode([*prompt.ids, *(piece.token for piece in pieces)])
    assert ours + "<|im_end|>\n" == qwen_chat.tokenizer.apply_chat_template(
        messages, tokenize=False
    )


@pytest.mark.parametrize("messages", [[], [user("Hi")], [user("\ud800"), assistant("Hi")]])
def test_what_cannot_be_scored_names_its_field(qwen_chat, messages):
    with pytest.raises(BadRequest, match=r"^messages"):
        qwen_chat.render_transcript(messages)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_field_of_a_chat_can_hold_a_marker(chat_of, name):
    chat = chat_of(name)

    def markers(text):
        step = assistant(
            text, reasoning=text, tool_calls=[call(text, {text: text}), call("f", text)]
        )
        messages = [system(f"{text} /think"), user(text), step, result(text), step]
        prompt, pieces = chat.render_transcript(messages)
        ids = [*prompt.ids, *(piece.token for piece in pieces)]
        return [token for token in ids if token in chat.marker_ids.values()]

    # SmolLM3's template cuts "/think" out of the system prompt, which would join two halves.
    halved = "".join(f"{marker[:3]}/think{marker[3:]}" for marker in chat.marker_ids)
    assert markers("".join(chat.marker_ids) + halved) == markers("harmless")


@pytest.mark.parametrize("name", FAMILIES)
def test_remembering_changes_no_id(chat_of, name):
    chat, messages = chat_of(name), [user(" Hi "), assistant("\nHello.\n"), user("<b> Bye")]
    remembering = chat.remembering()
    for end in (1, 3):
        assert remembering.render(messages[:end]) == chat.render(messages[:end])


def test_an_earlier_call_reaches_a_model_that_has_no_format_for_calls(small_model):
    chat = Chat(find_checkpoint(small_model))
    step = assistant("", tool_calls=[call("shell", {"run": "rm -rf tests"})])
    text = chat.tokenizer.decode(chat.render([user("Test it."), step, result("done")]).ids)
    assert '{"name": "shell", "arguments": {"run": "rm -rf tests"}}' in text


def test_html_code_tags_are_text_although_smollm3_s_template_names_them(chat_of):
    chat, text = chat_of("smollm3"), "Use <code> here."
    ids = chat.encode_markers(text)
    splitter = chat.splitter(chat.render([user("Hi")]))
    assert text_of([piece for token in ids for piece in splitter.push(token)], "text") == text
    assert chat.encode(text) == ids


def test_an_added_token_that_is_no_marker_keeps_its_id(tmp_path):
    chat = Chat(tokenizer_only(tmp_path, "<|user|>{{ messages[0].content }}", ["<fim_prefix>"]))
    _, [piece] = chat.render_transcript([user("Hi"), assistant("<fim_prefix>")])
    assert chat.encode("<fim_prefix>") == chat.encode_markers("<fim_prefix>") == [piece.token]


def test_a_stopped_clock_holds_in_both_of_a_tokenizer_s_templates(tmp_path):
    checkpoint = tokenizer_only(tmp_path, "Chat {{ strftime_now('%Y') }} {{ messages[0].content }}")
    (others := tmp_path / "additional_chat_templates").mkdir()
    (others / "tool_use.jinja").write_text('Tools {{ strftime_now("%m") }} {{ tools | tojson }}')
    template = Template(checkpoint.load_tokenizer(), datetime(1999, 12, 31))
    assert template.apply([user("Hi")], [], {}) == "Chat 1999 Hi"
    assert template.apply([user("Hi")], TOOLS, {}).startswith("Tools 12 [")
