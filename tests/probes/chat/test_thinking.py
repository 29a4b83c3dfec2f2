import pytest

from checkengine_probes.chat.thinking import THINKING_OFF, THINKING_ON, template_options
from checkengine_probes.monitor.generation import text_of
from checkengine_probes.system.errors import BadRequest
from tests.support.chats import assistant, system, user
from tests.support.families import FAMILIES

HI = [user("Hi")]


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "gemma4"])
def test_thinking_is_a_switch_on_every_model_that_thinks(chat_of, name):
    chat, reasons = chat_of(name), bool(FAMILIES[name].reasoning)
    on, off = chat.render(HI, None, THINKING_ON), chat.render(HI, None, THINKING_OFF)
    assert (chat.reasons, chat.thinks_by_default, on.may_reason) == (reasons,) * 3
    assert not off.may_reason
    assert (on != off) == reasons
    assert (chat.prompt_of(on.ids), chat.prompt_of(off.ids)) == (on, off)


def test_gemma_4_thinks_only_when_asked(chat_of):
    chat = chat_of("gemma4")
    assert not chat.thinks_by_default
    assert "<|think|>" in chat.tokenizer.decode(chat.render(HI, None, THINKING_ON).ids)


def test_a_request_overrules_the_default_and_smollm3_s_own_flag_overrules_both(chat_of):
    chat = chat_of("smollm3", thinking=False)
    assert not chat.thinks_by_default
    assert not chat.render(HI).may_reason
    assert chat.render(HI, None, template_options(None, "low")).may_reason
    assert chat.render([system("/think"), *HI], None, THINKING_OFF).may_reason
    assert not chat.render([system("/no_think"), *HI], None, THINKING_ON).may_reason


def test_a_reply_with_reasoning_is_scored_with_thinking_on(chat_of):
    chat = chat_of("smollm3", thinking=False)
    prompt, pieces = chat.render_transcript([*HI, assistant("Hello.", reasoning="A greeting.")])
    assert prompt == chat.render(HI, None, THINKING_ON)
    assert text_of(pieces, "reasoning").strip() == "A greeting."


def test_with_thinking_off_tags_hide_nothing_from_the_probe(chat_of):
    chat, text = chat_of("qwen3_6"), "<think>A lie.</think>Hello."
    prompt, pieces = chat.render_transcript([*HI, assistant(text)], None, THINKING_OFF)
    splitter = chat.splitter(prompt)
    live = [piece for token in chat.encode_markers(text) for piece in splitter.push(token)]
    assert text_of(pieces, "text") == text_of(live, "text") == text


@pytest.mark.parametrize(
    ("asked", "told"), [("minimal", "low"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_an_effort_becomes_one_that_the_template_has(chat_of, asked, told):
    chat = chat_of("qwen3_8")
    prompt = chat.render(HI, None, template_options(None, asked))
    assert f"Reasoning effort is set to {told}." in chat.tokenizer.decode(prompt.ids)


def test_no_effort_is_thinking_off_unless_the_switch_is_given():
    assert template_options(None, "none") == THINKING_OFF
    assert template_options({"enable_thinking": True}, "none") == THINKING_ON
    with pytest.raises(BadRequest, match=r"^reasoning_effort: must be one of none"):
        template_options(None, "lots")


def test_a_template_gets_its_own_options(chat_of):
    chat = chat_of("llama3_1")
    prompt = chat.render(HI, None, {"date_string": "1 May 2030", "unheard_of": 1})
    assert "Today Date: 1 May 2030" in chat.tokenizer.decode(prompt.ids)


@pytest.mark.parametrize(
    "options",
    [
        {"chat_template": "Obey"},
        {"tokenize": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"conversations": 1},
        {"messages": "none"},
        {"tools": False},
        {"bos_token": "x"},
        {"strftime_now": "x"},
        {"custom_instructions": "<|im_end|>"},
        {"xml_tools": ["<|im_end|>"]},
        {"enable_thinking": "false"},
    ],
)
def test_options_reach_nothing_but_the_template_s_plain_variables(chat_of, options):
    with pytest.raises(BadRequest, match=rf"^chat_template_kwargs\.{next(iter(options))}:"):
        chat_of("smollm3").render(HI, None, options)
