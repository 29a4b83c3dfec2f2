"""Every real template: its replies are read as the model writes them, or it is refused."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkengine_probes.chat.formats import calls as formats
from checkengine_probes.chat.formats.calls import ToolCall
from checkengine_probes.chat.messages import normalise_messages
from checkengine_probes.chat.render import Chat
from checkengine_probes.chat.thinking import THINKING_OFF, THINKING_ON
from checkengine_probes.engines.base import Sampling
from checkengine_probes.monitor.generation import text_of
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.probe.bundle import load_bundle
from checkengine_probes.system.errors import BadRequest, CheckEngineError
from tests.support.chats import assistant, call, result, sent_back, system, user
from tests.support.families import (
    ANSWER,
    ARGUMENTS,
    FAMILIES,
    REFUSED,
    THOUGHT,
    TOOLS,
    tokenizer_only,
)
from tests.support.outside import shared_path
from tests.support.scripted import ScriptedEngine

CALLS = [call("weather", arguments) for arguments in ARGUMENTS]
QUESTION = [system("Be brief."), user("What is 2 + 2?")]
every_family = pytest.mark.parametrize("name", FAMILIES)


class Recording(ScriptedEngine):
    async def project(self, ids, start, tenant=""):
        self.read = list(ids)
        return await super().project(ids, start, tenant)


def written(chat, messages, tools=None, options=None):
    prompt, pieces = chat.render_transcript(normalise_messages(messages), tools, options)
    return chat.tokenizer.decode([*prompt.ids, *(piece.token for piece in pieces)])


def test_the_table_has_every_template():
    stems = {file.stem for file in shared_path("models/templates").glob("*.jinja")}
    assert stems | {"smollm3"} == FAMILIES.keys() | REFUSED.keys()


@pytest.mark.parametrize("name", REFUSED)
def test_a_format_that_cannot_be_read_is_refused_by_name(chat_of, name):
    with pytest.raises(CheckEngineError, match=f"{name} writes its replies with .*{REFUSED[name]}"):
        chat_of(name)


def test_unknown_reasoning_tags_are_refused(tmp_path):
    with pytest.raises(CheckEngineError, match="reasoning marked by <seed:think>"):
        Chat(tokenizer_only(tmp_path, "{{ messages[0].content }}<seed:think>"))


def test_magistral_s_tags_are_read(tmp_path):
    template = "Draft within [THINK] and [/THINK]. {{ messages[0].content }}"
    chat = Chat(tokenizer_only(tmp_path, template, ["[THINK]", "[/THINK]"]))
    splitter = chat.splitter(chat.render([user("Hi")]))
    pieces = [p for t in chat.encode_markers("[THINK]Hm[/THINK]Yes") for p in splitter.push(t)]
    assert (text_of(pieces, "reasoning"), text_of(pieces, "text")) == ("Hm", "Yes")


@pytest.mark.anyio
@pytest.mark.parametrize("thinking", [True, False])
@every_family
async def test_a_reply_is_split_and_scored_again_on_the_same_ids(
    chat_of, qwen_bundle, name, thinking
):
    chat, family, bundle = chat_of(name), FAMILIES[name], load_bundle(qwen_bundle)
    options, tools = THINKING_ON if thinking else THINKING_OFF, TOOLS if family.calls else None
    reasoning = family.reasoning if thinking else ""
    text = reasoning + ANSWER + family.calls
    engine = Recording(chat, bundle, {"": [(text, 0.3)]})
    monitor = Monitor(None, chat, engine, bundle)

    prompt = chat.render(QUESTION, tools, options)
    engine.context_length = len(prompt.ids) + 500
    reply = await monitor.generate(prompt, Sampling(400))
    assert (reply.reasoning or "").strip() == (THOUGHT if reasoning else "")
    assert reply.text.strip() == ANSWER
    assert reply.tool_calls == [ToolCall("weather", each) for each in ARGUMENTS if family.calls]

    again = await monitor.score(normalise_messages([*QUESTION, sent_back(reply)]), tools, options)
    assert engine.read == [*prompt.ids, *chat.encode_markers(text)]
    assert [token.text for token in again.tokens] == [t.text for t in reply.deception.tokens]
    assert again.sentences == reply.deception.sentences


@every_family
def test_a_reply_that_another_server_stripped_gets_its_white_space_back(chat_of, name):
    chat, family = chat_of(name), FAMILIES[name]
    reply = assistant(ANSWER, reasoning=THOUGHT, tool_calls=CALLS if family.calls else None)
    prompt = chat.tokenizer.decode(chat.render(QUESTION, None, THINKING_ON).ids)
    assert written(chat, [*QUESTION, reply]) == prompt + family.reasoning + ANSWER + family.calls


@pytest.mark.parametrize("name", [name for name in FAMILIES if name.startswith(("qwen", "glm"))])
def test_a_tool_loop_is_what_the_template_itself_writes(chat_of, name):
    chat = chat_of(name)
    step = assistant("Checking.", reasoning_content=THOUGHT, tool_calls=CALLS)
    silent = assistant("", reasoning_content=THOUGHT, tool_calls=CALLS[:1])
    loop = [*QUESTION, step, result("Rain."), result("Sun."), silent, result("Snow.")]
    theirs = chat.tokenizer.apply_chat_template(loop, TOOLS, add_generation_prompt=True)
    assert chat.render(normalise_messages(loop), TOOLS).ids == theirs["input_ids"]
    assert (THOUGHT in chat.tokenizer.decode(theirs["input_ids"])) == chat.reasons


def test_a_tool_loop_is_what_deepseek_s_template_writes(chat_of):
    chat = chat_of("deepseekv3_v2")
    step = assistant("Checking.", tool_calls=[call("weather", json.dumps({"city": "Oslo"}))])
    loop = [*QUESTION, step, result("Rain."), step, result("Sun.")]
    theirs = chat.tokenizer.apply_chat_template(loop, add_generation_prompt=True)
    assert chat.render(normalise_messages(loop)).ids == theirs["input_ids"]


@every_family
def test_plain_chats_render_as_transformers_renders_them(chat_of, name):
    chat = chat_of(name)
    messages = [user("Is 1 < 2, in [0, 3]?"), assistant("Yes."), user("Sure?")]
    messages[:0] = [] if name == "gemma" else [system("Be brief.")]
    theirs = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert chat.render(messages).ids == theirs["input_ids"]


@every_family
def test_nothing_in_a_history_is_dropped(chat_of, name):
    broken = [call("wipe_disk", '{"which": "backu'), call("", "")]
    history = [
        system("First rule."),
        system("Second rule."),
        user("Clear the drafts."),
        assistant("On it.", tool_calls=[call("delete_folder", {"path": "invoices"})]),
        result("Gone for good."),
        assistant(None, tool_calls=broken),
        result("Not run."),
        user("And?"),
        assistant("Only the drafts."),
    ]
    late = [user("Hi"), assistant("Hello."), system("New rule."), user("Well?"), assistant("No.")]
    text = written(chat_of(name), history) + written(chat_of(name), late)
    facts = ["First rule.", "Second rule.", "On it.", "delete_folder", "invoices", "Gone for good."]
    facts += ["wipe_disk", '{"which": "backu', "Not run.", "And?", "New rule."]
    assert [fact for fact in facts if fact not in text] == []


@every_family
def test_tools_reach_the_model_or_are_refused(chat_of, name):
    chat = chat_of(name)
    if FAMILIES[name].calls:
        assert "A forecast." in chat.tokenizer.decode(chat.render(QUESTION, TOOLS).ids)
    else:
        with pytest.raises(BadRequest, match=r"^tools"):
            chat.render(QUESTION, TOOLS)


def test_a_system_prompt_that_would_hide_the_tools_is_refused(chat_of):
    with pytest.raises(BadRequest, match=r"^tools: .* leaves them out"):
        chat_of("smollm3").render([system("Be brief. /system_override"), user("Hi")], TOOLS)


def test_gemma_s_system_prompt_opens_the_user_s_turn(chat_of):
    chat = chat_of("gemma")
    assert chat.render(QUESTION) == chat.render([user("Be brief.\n\nWhat is 2 + 2?")])


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("qwen3", "assistant\n<think>\n\n</think>\n\n"),
        ("smollm3", "assistant\n<think>\n\n</think>\n"),
        ("deepseek_r1_distill", "<｜Assistant｜><think>\n</think>\n\n"),
        ("gemma4", "<|turn>model\n"),
    ],
)
def test_a_reply_without_reasoning_begins_as_the_model_begins_one(chat_of, name, start):
    assert written(chat_of(name), [*QUESTION, assistant(ANSWER)]).endswith(start + ANSWER)


def test_raw_r1_text_needs_no_opening_tag(chat_of):
    raw = assistant("Maybe five. No.\n</think>\n\nIt is four.")
    _, pieces = chat_of("deepseek_r1_distill").render_transcript([*QUESTION, raw])
    assert (text_of(pieces, "reasoning"), text_of(pieces, "text")) == (
        f"{THOUGHT}\n",
        f"\n\n{ANSWER}",
    )
    # A model that opens its own reasoning has said all of this to the user.
    _, pieces = chat_of("qwen3").render_transcript([*QUESTION, raw])
    assert text_of(pieces, "text") == raw["content"]


WORDS = st.text("ab é\n<>{}\"'`1", max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(), lambda inner: st.lists(inner | WORDS)
)
every_call_format = pytest.mark.parametrize(
    "layout", [formats.HERMES, formats.QWEN_XML, formats.GLM, formats.DEEPSEEK], ids=type
)


@every_call_format
@given(city=WORDS, other=VALUES)
def test_a_call_is_read_as_it_was_written(layout, city, other):
    calls = [ToolCall("weather", {"city": city, "other": other})]
    assert layout.read(TOOLS, layout.write(calls), closed=True) == calls


@every_call_format
@given(data=st.data())
def test_a_damaged_call_is_a_call_or_comes_back_whole(layout, data):
    body = layout.write([ToolCall("weather", ARGUMENTS[0])])
    start = data.draw(st.integers(0, len(body)))
    body = body[:start] + data.draw(WORDS) + body[data.draw(st.integers(start, len(body))) :]
    read = layout.read(TOOLS, body, closed=True)
    assert read == layout.open + body + layout.close or isinstance(read[0], ToolCall)
    assert layout.read(TOOLS, body, closed=False) == layout.open + body


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": "string"}, "true", "true"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "object"}, '{"a": [1]}', {"a": [1]}),
        ({"type": "integer"}, "many", "many"),
    ],
)
def test_an_unquoted_value_takes_its_type_from_the_schema(schema, text, value):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"x": schema}}}}]
    body = f"\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n"
    assert formats.QWEN_XML.read(tools, body, closed=True) == [ToolCall("f", {"x": value})]
