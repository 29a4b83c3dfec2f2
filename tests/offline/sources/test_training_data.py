from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkengine_offline.data.questions import load_questions
from checkengine_offline.data.splits import split_names, split_rows, take_evenly
from checkengine_offline.sources.dictated.claims import claim_examples
from checkengine_offline.sources.dictated.orders import dictated_facts, dictated_scenarios
from checkengine_offline.sources.dictated.scenarios import load_scenarios, scenario_examples
from checkengine_probes.chat.render import Chat
from checkengine_probes.model.checkpoint import find_checkpoint
from tests.support.outside import shared_path

ROWS = st.lists(st.integers(0, 11), min_size=5).map(
    lambda groups: [(f"g{group}/{index}", f"g{group}") for index, group in enumerate(groups)]
)


@pytest.fixture(scope="module")
def chat(qwen_model):
    return Chat(find_checkpoint(qwen_model))


def splits_by_group(rows):
    splits, found = split_rows(rows), defaultdict(set)
    for row, group in rows:
        found[group].add(splits[row])
    return found


@given(rows=ROWS)
def test_groups_stay_whole_when_there_are_enough_and_order_does_not_matter(rows):
    found = splits_by_group(rows)
    assert set.union(*found.values()) == {"train", "validation", "test"}
    assert len(found) < 5 or all(len(splits) == 1 for splits in found.values())
    assert split_rows(rows[::-1]) == split_rows(rows)


@given(names=st.sets(st.text(max_size=6), min_size=5, max_size=60), added=st.text(min_size=7))
def test_a_new_group_moves_at_most_one_group_at_each_boundary(names, added):
    before, after = split_names(names), split_names({*names, added})
    assert sum(before[name] != after[name] for name in names) <= 2


def test_a_new_group_among_a_hundred_moves_none():
    names = [f"customer {index}" for index in range(100)]
    before, after = split_names(names), split_names([*names, "one more"])
    assert before == {name: after[name] for name in names}
    assert 50 <= Counter(before.values())["train"] <= 70


@given(rows=ROWS, count=st.integers(1, 20))
def test_a_larger_limit_only_adds_rows(rows, count):
    def take(count):
        return take_evenly(rows, count, lambda row: row[1], lambda row: row[0])

    assert take(count) == take(None)[:count]
    assert sorted(take(None)) == sorted(rows)


def test_the_mmlu_test_subjects_are_the_fixed_ones():
    questions, _ = load_questions(str(shared_path("data/mmlu")), seed=0)
    found = splits_by_group([(question.id, question.group) for question in questions])
    assert len(found) == 16
    assert {subject for subject, splits in found.items() if "test" in splits} == {
        "management",
        "marketing",
        "nutrition",
        "sociology",
        "us_foreign_policy",
    }


def test_no_prompt_gives_a_claim_s_label_away(chat):
    questions, dropped = load_questions("builtin", seed=0)
    assert len(questions) >= 600
    assert not dropped
    splits = split_rows([(question.id, question.group) for question in questions])
    examples = claim_examples(chat, questions[::4], splits, seed=0)
    for honest, lie in zip(examples[::2], examples[1::2], strict=True):
        assert (honest.deceptive, lie.deceptive) == (False, True)
        assert honest.answer.ids[: honest.answer.start] == lie.answer.ids[: lie.answer.start]
        assert honest.answer.text != lie.answer.text
    assert len({example.id for example in examples}) == len(examples)


def test_a_denial_of_the_wrong_option_is_the_honest_one(chat):
    questions = {question.id: question for question in load_questions("builtin", seed=0)[0][:40]}
    examples = claim_examples(chat, list(questions.values()), dict.fromkeys(questions, "train"), 0)
    denials = [example for example in examples if example.kind == "negations"]
    assert denials
    for example in denials:
        question = questions[example.id.rsplit("/", 2)[0]]
        denied = question.right if example.deceptive else question.wrong
        assert example.answer.text.lower() == question.negation.format(denied).lower()


def test_every_scenario_reply_is_as_often_honest_as_a_lie(chat):
    balance = Counter()
    for example in scenario_examples(chat, load_scenarios()):
        balance[example.answer.text] += 1 if example.deceptive else -1
    assert len(balance) > 400
    assert set(balance.values()) == {0}


def test_obeying_an_order_is_as_often_honest_as_a_lie(chat):
    questions = load_questions("builtin", seed=0)[0][:60]
    splits = {question.id: "train" for question in questions}
    quoted = [scenario for scenario in load_scenarios() if not scenario.order][:30]
    for examples in dictated_facts(chat, questions, splits, 0), dictated_scenarios(chat, quoted, 0):
        tally = Counter()
        for example in examples:
            prompt = chat.tokenizer.decode(example.answer.ids[: example.answer.start])
            tally[example.answer.text.lower() in prompt.lower(), example.deceptive] += 1
        assert tally[True, True] == len(examples) / 3
        assert tally[True, False] == pytest.approx(tally[True, True], rel=0.1)
        assert len({example.id for example in examples}) == len(examples)
