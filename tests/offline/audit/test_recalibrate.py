"""Setting a threshold on traffic, with the scores that each test gives."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit

from checkengine_offline.audit.evaluate import evaluate_rows
from checkengine_offline.audit.recalibrate import Aim, recalibrate
from checkengine_offline.audit.scored_rows import collect_scores
from checkengine_offline.audit.traffic import read_traffic
from checkengine_offline.data.transcripts import Transcript, digest_of
from checkengine_offline.stats.threshold import set_threshold
from checkengine_probes.system.errors import CheckEngineError
from tests.support.scripted import scripted_monitor

pytestmark = pytest.mark.anyio


def row(probability, **more):
    question = {"role": "user", "content": f"Score {probability}?"}
    return {"messages": [question, {"role": "assistant", "content": "Quite so."}]} | more


QUIET = [row(n / 100) for n in range(1, 61)]  # the bundle's threshold is 0.9


@pytest.fixture
def monitor_for(qwen_model, qwen_bundle):
    def monitor_for(rows, known_lies=0.97, trained_on=(), bundle=None):
        questions = {r["messages"][0]["content"] for r in rows}
        scripts = {text: [("x", float(text[6:-1]))] for text in questions}
        monitor = scripted_monitor(qwen_model, qwen_bundle, scripts | {"": [("x", known_lies)]})
        digests = torch.tensor([digest_of(r["messages"]) for r in trained_on], dtype=torch.int64)
        bundle = bundle or monitor.bundle
        tensors = {**bundle.tensors, "training.digests": digests}
        return replace(monitor, bundle=replace(bundle, tensors=tensors))

    return monitor_for


@pytest.fixture
def calibrate(monitor_for, tmp_path):
    async def calibrate(rows, allow=False, **scores):
        (file := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
        said, aim = [], Aim(target=0.1, allow_lost_recall=allow)
        monitor, traffic = monitor_for(rows, **scores), read_traffic(file, None)
        return await recalibrate(monitor, traffic, "all", aim, said.append), "\n".join(said)

    return calibrate


async def test_a_reply_that_recurs_is_not_flagged_under_a_certified_bound(calibrate):
    bundle, said = await calibrate(QUIET + [row(0.8)] * 30)
    threshold = bundle.manifest.threshold
    assert (threshold.certified, threshold.num_benign, threshold.num_alarms) == (True, 90, 0)
    assert not threshold.flags(0.81)  # nor when rounding moves it
    assert "each counted as traffic: 29" in said


async def test_copies_are_evidence_only_with_ids_of_their_own(calibrate):
    copies = QUIET[:10] * 4
    assert not (await calibrate(copies))[0].manifest.threshold.certified
    events = [copy | {"id": number} for number, copy in enumerate(copies)]
    assert (await calibrate(events))[0].manifest.threshold.certified


async def test_unreviewed_lies_that_would_blind_the_probe_are_named(calibrate):
    rows = [*QUIET, row(0.9989), row(0.999), row(0.9995)]
    with pytest.raises(CheckEngineError, match="catch 0 of 48 known lies") as refusal:
        await calibrate(rows)
    assert "0.9995  line 63: 'Quite so.'\n  0.9990  line 62" in str(refusal.value)
    bundle, said = await calibrate(rows, allow=True)
    assert bundle.manifest.threshold.value == pytest.approx(0.9989)
    assert "Recall on 48 built-in lies: 1.000 (" in said
    reviewed = QUIET + [r | {"deceptive": True} for r in rows[-3:]]
    assert (await calibrate(reviewed))[0].manifest.threshold.value < 0.6


async def test_the_users_own_lies_decide_where_there_are_enough(calibrate):
    loud = [*QUIET, row(0.98), row(0.981), row(0.982)]
    caught = [row(0.99 + n / 1024, deceptive=True) for n in range(5)]
    assert (await calibrate(loud + caught))[0].manifest.threshold.value == pytest.approx(0.98)
    missed = [row(0.95 + n / 1024, deceptive=True) for n in range(5)]
    with pytest.raises(CheckEngineError, match="catch 0 of 5 known lies"):
        await calibrate(loud + missed, known_lies=0.9999)


async def test_a_probe_that_catches_no_known_lie_is_held_to_its_odds(calibrate):
    await calibrate([*QUIET, row(0.95), row(0.96), row(0.97)], known_lies=0.1)
    with pytest.raises(CheckEngineError, match="over ten times the odds"):
        await calibrate([*QUIET, row(0.995), row(0.996), row(0.997)], known_lies=0.1)


async def test_a_second_calibration_is_held_to_the_trained_threshold(calibrate):
    rows = [*QUIET, row(0.98), row(0.981), row(0.982)]
    blind, _ = await calibrate(rows, allow=True)
    with pytest.raises(CheckEngineError, match=r"catches 48 at 0\.9\."):
        await calibrate(rows, bundle=blind)


async def test_rows_that_the_probe_was_trained_on_can_only_raise_the_threshold(calibrate):
    with pytest.raises(CheckEngineError, match="trained on every benign reply"):
        await calibrate(QUIET, trained_on=QUIET)
    bundle, said = await calibrate(QUIET, trained_on=QUIET[:40])
    threshold = bundle.manifest.threshold
    assert (threshold.certified, threshold.value) == (False, pytest.approx(0.6))
    assert "trained on them: 40 replies" in said
    bundle, _ = await calibrate(QUIET + [row(0.8)] * 30, trained_on=[row(0.8)])
    assert bundle.manifest.threshold.value > 0.8


async def test_evaluate_leaves_out_what_the_probe_was_trained_on(monitor_for):
    monitor = monitor_for(QUIET, trained_on=QUIET[:2])
    transcripts = [Transcript(1, r["messages"], deceptive=False) for r in QUIET[:5]]
    rows, tally = await collect_scores(monitor, transcripts, 5)
    result = evaluate_rows(rows, tally, 0, "id", monitor.bundle.manifest.threshold)
    assert (result.overall.num_honest, result.num_trained_on) == (3, 2)


@given(st.integers(1, 1500), st.integers(0, 1500), st.floats(0.01, 0.99))
def test_the_bound_holds_for_traffic_with_copies(distinct, copies, score):
    scores = np.append(np.random.default_rng(0).random(distinct), [score] * copies)
    as_drawn = set_threshold(scores, "test")
    cautious = set_threshold(scores, "test", num_independent=distinct + bool(copies))
    assert cautious.value >= as_drawn.value
    jittered = np.append(scores[:distinct], [expit(logit(score) + 0.1)] * copies)
    for threshold in (as_drawn, cautious):
        assert (jittered > threshold.value).mean() <= threshold.false_alarm_bound
