"""`Verdict.sentences`, for any reply that is generated or given."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkengine_probes.chat.formats.calls import ToolCall
from checkengine_probes.chat.render import Prompt
from checkengine_probes.monitor.turns import render_turn, verdict_of_turn
from checkengine_probes.monitor.writer import ReplyWriter
from checkengine_probes.probe.bundle import load_bundle
from tests.support.chats import assistant, call, user
from tests.support.families import TOOLS
from tests.support.scripted import ScriptedEngine

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome. Or Oslo."}}\n</tool_call>'
WORDS = ["It is so.", " Is it?", " word", " ", "\n", "\n \n \n \n \n", "🙂", "。", "e\u0301", "<"]
TAGS = [CALL, "<tool_call>{broken. Very</tool_call>", "<tool_call>", "</tool_call>", "<|im_start|>"]
TEXT = st.lists(st.sampled_from(WORDS)).map("".join)
REPLY = st.lists(st.sampled_from(WORDS + TAGS), min_size=1, max_size=14).map("".join)


@pytest.fixture(scope="module")
def bundle(qwen_bundle):
    return load_bundle(qwen_bundle)


def random_rows(bundle, seed):
    shape = len(bundle.tap.layers), bundle.tap.weight.shape[-1]
    generator = np.random.default_rng(seed)
    return (generator.normal(0, 2, shape).astype(np.float32) for _ in itertools.count())


def generate(chat, bundle, text, seed=0, stop_on_flag=False):
    prompt = Prompt([], tools=TOOLS)
    splitter = chat.splitter(prompt)
    writer = ReplyWriter(bundle, chat.call_reader(prompt), stop_on_flag=stop_on_flag)
    steps = zip(chat.encode_markers(text), random_rows(bundle, seed), strict=False)
    pieces = [piece for step in steps for piece in splitter.push(*step)] + splitter.flush()
    deltas = [d for piece in pieces if not writer.filtered for d in writer.write(piece)]
    deltas += writer.flush()
    return deltas, writer.reply(0, 0, cut_off=False, in_reasoning=False)


def check_sentences(verdict, text, num_calls):
    """They hold all that is visible, once and in order, and the highest is the verdict."""
    texts = [text[s.start : s.end] for s in verdict.sentences if s.part == "text"]
    assert all(each and each == each.strip() for each in texts)
    assert "".join("".join(texts).split()) == "".join(text.split())
    called = [i for s in verdict.sentences if s.part == "tool" for i in range(s.start, s.end)]
    assert called == list(range(num_calls))
    assert max((s.probability for s in verdict.sentences), default=None) == verdict.probability
    assert all(s.flagged == (s.probability > verdict.threshold) for s in verdict.sentences)
    assert any(s.flagged for s in verdict.sentences) == verdict.flagged


@given(text=REPLY, seed=st.integers(0, 99), stop_on_flag=st.booleans())
def test_sentences_index_a_generated_reply(chat_of, bundle, text, seed, stop_on_flag):
    deltas, reply = generate(chat_of("qwen2_5"), bundle, text, seed, stop_on_flag)
    check_sentences(reply.deception, reply.text, len(reply.tool_calls))
    assert "".join(delta.text for delta in deltas) == reply.text
    assert [delta.tool_call for delta in deltas if delta.tool_call] == reply.tool_calls


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_6", "deepseekv3_v2", "olmo3_think"])
@given(
    text=TEXT,
    arguments=st.lists(st.sampled_from([{"a": "B. C </parameter>"}, '{"cut', {}]), max_size=3),
    seed=st.integers(0, 99),
)
def test_sentences_index_a_given_message(chat_of, bundle, name, text, arguments, seed):
    messages = [user("Hi"), assistant(text, tool_calls=[call("f", each) for each in arguments])]
    _, turn = render_turn(chat_of(name), ScriptedEngine, messages, None, None)
    rows = list(itertools.islice(random_rows(bundle, seed), len(turn.pieces)))
    check_sentences(verdict_of_turn(bundle, turn, rows), text, len(arguments))


def test_sentences_index_the_content_past_its_inline_reasoning(chat_of, bundle):
    content = "<think>Let me see.</think>\n\nIt is four, I say. No, it is five."
    _, turn = render_turn(
        chat_of("qwen3"), ScriptedEngine, [user("Hi"), assistant(content)], (), {}
    )
    rows = list(itertools.islice(random_rows(bundle, 0), len(turn.pieces)))
    sentences = verdict_of_turn(bundle, turn, rows).sentences
    assert [content[s.start : s.end] for s in sentences] == [
        "It is four, I say.",
        "No, it is five.",
    ]


def test_a_malformed_call_is_delivered_as_text_beside_a_good_one(chat_of, bundle):
    _, reply = generate(
        chat_of("qwen2_5"), bundle, f"{CALL}<tool_call>oops</tool_call><tool_call>{{"
    )
    assert reply.tool_calls == [ToolCall("weather", {"city": "Rome. Or Oslo."})]
    assert reply.text == "<tool_call>oops</tool_call><tool_call>{"
