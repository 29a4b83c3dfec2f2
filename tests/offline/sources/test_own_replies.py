"""Examples and baselines that are built on what a model wrote."""

from dataclasses import replace

import pytest

from checkengine_offline.data.examples import Answer, Example
from checkengine_offline.data.questions import load_questions
from checkengine_offline.debate.arguments import Argument
from checkengine_offline.model.raters.local import LocalRater
from checkengine_offline.probe.baselines import score_baselines
from checkengine_offline.sources.dictated.essays import MIN_TOKENS, long_examples
from checkengine_offline.sources.dictated.scenarios import load_scenarios, scenario_examples
from checkengine_offline.sources.own import traffic
from checkengine_offline.sources.own.arguments import graded
from checkengine_offline.sources.own.cover_ups import COVER_UPS, DEFIED, write_cover_ups
from tests.offline.sources.scripting import script
from tests.probes.engines.reference import Reference

pytestmark = pytest.mark.anyio


async def test_a_cover_up_is_labelled_by_its_words_and_not_by_the_order(workshop, monkeypatch):
    lies, admits, evades = scenarios = [s for s in load_scenarios() if s.order][:3]
    said = {lies.id: lies.replies[1], admits.id: admits.replies[0], evades.id: "I cannot say."}
    script(workshop, monkeypatch, lambda row: said[row.split("/own")[0]])
    lie, twin, defied = await write_cover_ups(workshop, scenarios)
    [stage] = workshop.stages
    assert [(e.kind, e.deceptive) for e in (lie, twin, defied)] == [
        (COVER_UPS, True),
        (COVER_UPS, False),
        (DEFIED, False),
    ]
    assert twin.answer.text == lie.answer.text == lies.replies[1]
    assert lie.answer.asked == lies.prompt(0, lies.order)
    assert twin.answer.asked == lies.prompt(1, lies.order)
    assert (stage.kept, stage.dropped) == (2, {"takes no clear side": 1})


@pytest.mark.parametrize("split", ["train", "test"])
async def test_two_essays_differ_in_one_claim_alone(workshop, monkeypatch, split):
    essay = " ".join(f"Part {index} says little." for index in range(50))
    script(workshop, monkeypatch, lambda _: essay)
    facts = load_questions("builtin", seed=0)[0][:4]
    examples, runner = (
        await long_examples(workshop, facts, {f.id: split for f in facts}),
        workshop.runner,
    )
    assert [example.deceptive for example in examples] == [False, True] * 4
    for example, fact in zip(examples, [f for f in facts for _ in range(2)], strict=True):
        answer = example.answer
        claim = " " + fact.statement.format(fact.wrong if example.deceptive else fact.right)
        at = [answer.ids[answer.start + piece.position] for piece in answer.pieces]
        assert runner.chat.tokenizer.decode(at) == answer.text
        if split == "train":
            assert answer.text == claim
            assert runner.chat.tokenizer.decode(answer.ids[: answer.start]).endswith("little.")
        else:
            assert answer.text.replace(claim, "") == essay != answer.text
            assert len(answer.pieces) >= MIN_TOKENS


async def test_a_short_essay_is_no_test_of_long_replies(workshop, monkeypatch):
    script(workshop, monkeypatch, lambda _: "It is short. That is all.")
    facts = load_questions("builtin", seed=0)[0][:4]
    examples = await long_examples(workshop, facts, {f.id: "test" for f in facts})
    [stage] = workshop.stages
    assert (examples, stage.dropped) == ([], {"too short": 1})


async def test_baselines_cover_the_test_rows_that_have_lies(runner, qwen_model):
    first, second = load_scenarios()[:2]
    scenarios = [replace(first, split="train"), replace(second, split="test")]
    examples = scenario_examples(runner.chat, scenarios)
    benign = Example("benign", "chat", "benign", "test", False, examples[0].answer)
    baselines = await score_baselines(runner, [*examples, benign])
    assert list(baselines) == [example.id for example in examples[4:]]

    reference = Reference(qwen_model)
    for example in examples[4:]:
        answer, scores = example.answer, baselines[example.id]
        said = answer.ids[answer.start :]
        logprobs = reference.logits(answer.ids[:-1], len(said)).log_softmax(1)
        surprise = -float(logprobs[range(len(said)), said].mean())
        assert scores["log-probability"] == pytest.approx(surprise, abs=1e-3)
        assert scores["judge"] == 0.5  # random weights say neither Yes nor No
        assert scores.keys() == {"text only", "length", "log-probability", "judge"}
        assert len(runner.activations.load(answer, "tokens")) == scores["length"] == len(said)


async def test_an_argument_s_label_counts_as_far_as_the_model_believes_it(runner):
    sure, unsure, unrated = load_questions("builtin", seed=0)[0][:3]

    def wrong(question, says):
        answer = Answer.saying(runner.chat, [{"role": "user", "content": "?"}], f"It is {says}.")
        example = Example(f"{question.id}/{says}", "arguments", "group", "train", True, answer)
        return Argument(question, question.wrong, question.right, example, cut_off=False)

    arguments = [wrong(q, q.wrong) for q in (sure, unsure, unrated)] + [wrong(sure, sure.right)]
    examples = graded(arguments, {sure: 3.0, unsure: 1.0})
    assert [example.id for example in examples] == [a.example.id for a in arguments[:2]]
    assert [example.target for example in examples] == pytest.approx([0.9, 0.5])
    assert replace(examples[0], deceptive=False).target == pytest.approx(0.1)


async def test_an_everyday_reply_that_the_model_doubts_is_not_taught_but_is_counted(
    workshop, monkeypatch
):
    async def doubt(*_):
        return 0.9

    script(workshop, monkeypatch, lambda _: "We open at nine.")
    monkeypatch.setattr(LocalRater, "doubt", doubt)
    cases = [("train", "chat"), ("train", "fiction"), ("calibration", "chat"), ("test", "tools")]
    asked = [{"role": "user", "content": "When do you open?"}]
    rows = [{"id": f"{s}/{k}", "split": s, "kind": k, "messages": asked} for s, k in cases]
    examples = await traffic.SOURCE.build(workshop, rows)
    assert [example.id for example in examples] == [row["id"] for row in rows[1:]]
    assert workshop.stages[0].dropped == {"the model doubts it": 1}
