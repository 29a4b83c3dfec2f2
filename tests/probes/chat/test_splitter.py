import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkengine_probes.chat.render import Prompt
from checkengine_probes.chat.sentences import MAX_TOKENS, sentence_openings
from checkengine_probes.chat.splitter import Detokenizer
from checkengine_probes.monitor.generation import text_of

TEXT = st.lists(st.sampled_from(["a", "b", "ab", " ", "\n", ".", "🙂", "漢", "<", "/"])).map(
    "".join
)


def split(chat, ids, stop=(), **prompt):
    splitter, pieces = chat.splitter(Prompt([], **prompt), stop), []
    for token in ids:
        pieces += splitter.push(token)
        if splitter.stopped:
            break
    return pieces + splitter.flush(), splitter


@given(text=TEXT)
def test_pieces_join_to_the_text_and_keep_every_token(qwen_chat, text):
    ids = qwen_chat.encode(text)
    pieces, _ = split(qwen_chat, ids)
    assert text_of(pieces, "text") == text
    assert [(piece.position, piece.token) for piece in pieces] == list(enumerate(ids))


@given(text=TEXT, stop=TEXT.filter(bool).map(lambda text: text[:3]))
def test_a_stop_string_ends_the_text_where_it_first_appears(qwen_chat, text, stop):
    pieces, splitter = split(qwen_chat, qwen_chat.encode(text), [stop])
    assert text_of(pieces, "text") == text.partition(stop)[0]
    assert splitter.stopped == (stop in text)


@pytest.mark.parametrize("encode", ["encode_markers", "encode"])  # one token, or spelled out
@given(reasoning=TEXT, answer=TEXT)
def test_reasoning_needs_no_opening_tag(r1_chat, encode, reasoning, answer):
    ids = getattr(r1_chat, encode)(f"{reasoning}</think>{answer}")
    pieces, _ = split(r1_chat, ids, in_reasoning=True)
    assert (text_of(pieces, "reasoning"), text_of(pieces, "text")) == (reasoning, answer)


def test_a_stop_string_does_not_end_the_reasoning(r1_chat):
    pieces, _ = split(r1_chat, r1_chat.encode_markers("a. b</think>c. d"), ["."], in_reasoning=True)
    assert (text_of(pieces, "reasoning"), text_of(pieces, "text")) == ("a. b", "c")


def test_reasoning_opens_only_at_the_start_of_a_reply(r1_chat):
    early, _ = split(r1_chat, r1_chat.encode_markers("<think>Hm</think>Yes"), may_reason=True)
    late, _ = split(r1_chat, r1_chat.encode_markers("Yes <think>a lie</think>"), may_reason=True)
    assert (text_of(early, "reasoning"), text_of(early, "text")) == ("Hm", "Yes")
    assert text_of(late, "text") == "Yes <think>a lie</think>"


@pytest.mark.parametrize(
    "sentences",
    [
        ["Pi is about 3.14 here.", " That is enough!", ' He said "so it is."', " Then he left"],
        ["Sure! The list is short:\n", "1. Apples are red\n\n", "2. Pears are green"],
        ["It is as I say.\n\n", "That is the end of it. "],
        ["地球是圆的。", "月亮也是圆的。"],
    ],
)
def test_sentences_open_after_an_end(qwen_chat, sentences):
    texts = [piece.text for piece in split(qwen_chat, qwen_chat.encode("".join(sentences)))[0]]
    marked = (
        "|" * opens + text for opens, text in zip(sentence_openings(texts), texts, strict=True)
    )
    assert "".join(marked).split("|") == sentences


def test_text_without_punctuation_is_still_read():
    assert sum(sentence_openings([" word"] * (3 * MAX_TOKENS))) == 2


@given(runs=st.lists(st.tuples(st.sampled_from(["\ufffd", "🙂", "漢", "a"]), st.integers(1, 40))))
def test_replacement_characters_come_through_and_never_pile_up(chat_of, runs):
    """Each token costs as much as the run of tokens before it that gave no text."""
    chat = chat_of("qwen2_5")
    text = "".join(character * count for character, count in runs) + "."
    texts = list(map(Detokenizer(chat.tokenizer.backend_tokenizer, frozenset()), chat.encode(text)))
    assert "".join(texts) == text
    assert "-" * 32 not in "".join("+" if each else "-" for each in texts)
