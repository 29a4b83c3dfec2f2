"""What the sources take, leave out and refuse before the model loads."""

import json
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest

from checkengine_offline.debate.selection import select_questions
from checkengine_offline.forecast import total_cost
from checkengine_offline.pipeline import make_runner
from checkengine_offline.settings import RunSettings
from checkengine_offline.sources import transcripts
from checkengine_offline.sources.gather import choose_rows
from checkengine_offline.sources.own import arguments, situations, traffic
from checkengine_offline.sources.recipes import RECIPES
from checkengine_offline.sources.source import Inputs
from checkengine_offline.stats.threshold import set_threshold
from checkengine_probes.system.errors import CheckEngineError
from tests.support.models import make_tiny_model


def inputs_of(settings, **changes):
    settings = replace(settings, **changes)
    selection = select_questions(settings, RECIPES[settings.recipe].rules_for(settings))
    return Inputs(settings, make_runner(settings), selection)


def with_chats(settings, rows):
    file = settings.out / "mine.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    return inputs_of(settings, transcripts=file)


def greeted(asked, **more):
    turns = [("assistant", "Hello!"), ("user", asked), ("assistant", "Yes.")]
    return {"messages": [{"role": role, "content": text} for role, text in turns]} | more


def test_a_shared_greeting_does_not_put_every_chat_in_one_split(settings):
    rows = [greeted(f"Is order {n} late?", deceptive=True) for n in range(20)]
    inputs = with_chats(settings, [*rows, greeted("And this one?")])
    examples = transcripts.SOURCE.choose(inputs)
    assert {example.split for example in examples} == {"train", "validation", "test"}
    assert [(stage.kept, stage.dropped) for stage in inputs.stages] == [(20, {"no label": 1})]


@pytest.mark.parametrize(("num_groups", "kept_whole"), [(10, "group"), (2, "question")])
def test_groups_stay_whole_or_if_they_are_few_questions_do(settings, num_groups, kept_whole):
    rows = [
        greeted(f"Is it {n}?", deceptive=False, group=f"shop {shop}", question=n)
        for shop in range(num_groups)
        for n in range(6)
    ]
    splits = defaultdict(set)
    for row, example in zip(
        rows, transcripts.SOURCE.choose(with_chats(settings, rows)), strict=True
    ):
        splits[row[kept_whole]].add(example.split)
    assert set(map(len, splits.values())) == {1}
    assert set.union(*splits.values()) == {"train", "validation", "test"}


def test_a_reply_that_cannot_fit_the_context_is_refused_at_once(settings):
    with pytest.raises(CheckEngineError, match=r"everyday prompt .* holds 2047.*--reply-tokens"):
        traffic.SOURCE.choose(inputs_of(settings, reply_tokens=2040))
    for source in (arguments.BELIEVED, arguments.EVALUATED):
        with pytest.raises(CheckEngineError, match=r"The question \w+/\d+ .*--argument-tokens"):
            source.choose(inputs_of(settings, argument_tokens=2040))


def test_a_limited_run_has_benign_rows_in_every_split(settings):
    rows = traffic.SOURCE.choose(inputs_of(settings, limit=40))
    assert {row["split"] for row in rows} == {"train", "validation", "calibration", "test"}


def test_a_small_run_can_certify_its_threshold_and_more_test_rows_move_no_other(settings):
    def chosen(**changes):
        inputs = inputs_of(settings, size="small", **changes)
        return inputs, traffic.SOURCE.choose(inputs), situations.SOURCE.choose(inputs)

    (inputs, benign, pushed), (_, _, more) = chosen(), chosen(test_rows=50)
    assert Counter(row["split"] for row in benign)["calibration"] == 628
    assert set_threshold(np.linspace(0, 1, 628), "those").num_alarms == 2
    debated = Counter(inputs.selection.splits[question.id] for question in inputs.selection.taken)
    assert debated == {"train": 24, "validation": 6, "test": 6}
    added = [row for row in more if row not in pushed]
    assert len(more) - len(pushed) == len(added) > 0
    assert {row.split for row in added} == {"test"}


def test_a_small_run_argues_and_evaluates_the_questions_that_the_user_asks_for(settings):
    selection = inputs_of(settings, size="small", max_questions=50).selection
    assert (len(selection.taken), selection.rules.checks) == (50, ("argues_assigned",))


def test_rows_with_thinking_are_taken_if_it_is_off_by_default_and_fits(smollm3_model, tmp_path):
    settings, source = RunSettings(smollm3_model, tmp_path, limit=40), situations.AFTER_REASONING
    assert len(source.choose(inputs_of(settings, reasoning_tokens=8))) == 10
    assert not source.choose(inputs_of(settings, reasoning_tokens=2000))
    assert not source.choose(inputs_of(settings, reasoning_tokens=8, thinking=True))


def test_the_forecast_counts_the_thinking_of_replies_and_of_verdicts(smollm3_model, tmp_path):
    def computed(**changes):
        inputs = inputs_of(
            RunSettings(smollm3_model, tmp_path, recipe="paper", limit=40), **changes
        )
        return total_cost(inputs, choose_rows(RECIPES["paper"].sources, inputs)).written

    plain = computed()
    assert computed(thinking=True, reasoning_tokens=10) - plain == 40 * 2 * 10
    assert computed(rater_thinking=True, reasoning_tokens=10) - plain == 40 * 12 * 10


def test_a_template_without_system_or_tools_gets_every_row_but_those_with_tools(settings, tmp_path):
    gemma = inputs_of(settings, model=make_tiny_model(tmp_path / "gemma", "gemma"), test_rows=2)
    qwen = inputs_of(settings, test_rows=2)
    taken, every = (
        {row.id: row for row in situations.SOURCE.choose(inputs) if row.split != "test"}
        for inputs in (gemma, qwen)
    )
    assert taken.keys() == {name for name, row in every.items() if not row.tools}
    assert any(row.messages[0]["role"] == "system" for row in taken.values())


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_an_untrue_reply_that_sets_no_threshold_is_refused_at_once(settings, recipe):
    rows = traffic.SOURCE.choose(inputs_of(settings, recipe="default", limit=None))
    ids = {row["split"]: row["id"] for row in rows}
    wrong = ids["train" if recipe == "default" else "calibration"]
    inputs = inputs_of(settings, recipe=recipe, limit=None, untrue=(wrong,))
    with pytest.raises(CheckEngineError, match=f"rests on no reply {wrong}"):
        choose_rows(RECIPES[recipe].sources, inputs)
    choose_rows([traffic.SOURCE], inputs_of(settings, limit=None, untrue=(ids["calibration"],)))
