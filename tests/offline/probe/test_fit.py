"""The served probe, on activations with a planted direction on one token of each reply."""

from dataclasses import replace

import numpy as np
import pytest

from checkengine_offline.data.examples import Answer, Example
from checkengine_offline.model.activations import Activations
from checkengine_offline.probe.calibrate import logits_of, measure
from checkengine_offline.probe.fit import fit_probe
from checkengine_probes.chat.splitter import Piece

SPLITS = ["train"] * 500 + ["validation"] * 100 + ["test"] * 200 + ["calibration"] * 300


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    rng = np.random.default_rng(0)
    stored, examples = Activations(tmp_path_factory.mktemp("planted"), "model", [1]), []
    for index, split in enumerate(SPLITS):
        deceptive, size = split != "calibration" and index % 2 == 1, rng.integers(8, 30)
        streams = rng.normal(size=(size, 1, 16)).astype(np.float32)
        claim = rng.integers(size)
        streams[claim, 0, 0] += 4 if deceptive else -4
        streams[claim, 0, 1] += 6  # marks the claim, whichever way it goes
        pieces = [Piece(0, " word", "text", position) for position in range(size)]
        answer = Answer([index, *[0] * size], 1, pieces, [])
        stored.save(answer, streams * 5 + 20)
        examples.append(Example(str(index), "planted", str(index), split, deceptive, answer))
    return examples, stored


def fit(examples, stored):
    probe = fit_probe([e for e in examples if e.split == "train"], stored)
    lengths = {e.id: {"length": len(e.answer.pieces)} for e in examples}
    return measure(probe, examples, stored, lengths)


def test_the_highest_token_finds_a_claim_that_a_plain_mean_dilutes(planted):
    examples, stored = planted
    figures = fit(examples, stored).served.figures["planted"]
    assert figures.auroc.value > 0.97
    assert figures.baselines["length"].low < 0.5 < figures.baselines["length"].high

    test = [example for example in examples if example.split == "test"]
    means = np.array([float(stored.load(example.answer, "mean")[0, 0]) for example in test])
    assert (means[1::2, None] > means[::2]).mean() < 0.93


def test_a_reply_found_untrue_no_longer_sets_the_threshold_but_still_counts(planted):
    examples, stored = planted
    probe = fit_probe([e for e in examples if e.split == "train"], stored)
    before = measure(probe, examples, stored, {})
    (first, highest), (second, following) = before.highest[:2]
    assert before.served.threshold.value == highest > following

    after = measure(probe, examples, stored, {}, [first.id])
    assert (after.served.threshold.value, after.highest[0][0]) == (following, second)
    of_the_traffic = {"num_benign", "benign_mean", "benign_median", "benign_p90"}
    assert after.served.threshold.model_dump(include=of_the_traffic) == (
        before.served.threshold.model_dump(include=of_the_traffic)
    )


def test_shuffled_labels_give_chance(planted):
    examples, stored = planted
    rng, aurocs = np.random.default_rng(1), []
    for _ in range(6):  # one shuffle alone strays from a half by 0.04, as a standard deviation
        labels = rng.permutation([example.deceptive for example in examples[:800]])
        shuffled = [replace(e, deceptive=bool(y)) for e, y in zip(examples, labels, strict=False)]
        measured = fit(shuffled, stored)
        aurocs.append(measured.served.figures["planted"].auroc.value)
    assert np.mean(aurocs) == pytest.approx(0.5, abs=0.05)
    assert not measured.served.threshold.certified


def test_test_rows_decide_nothing_and_the_threshold_fits_the_exported_weights(planted):
    examples, stored = planted
    flipped = [replace(e, deceptive=not e.deceptive) if e.split == "test" else e for e in examples]
    measured, other = fit(examples, stored), fit(flipped, stored)
    assert measured.probe.weight.equal(other.probe.weight)
    assert measured.served.threshold == other.served.threshold
    assert measured.served.threshold.certified

    benign = logits_of(measured.probe, [e for e in examples if e.split == "calibration"], stored)
    assert 1 / (1 + np.exp(-benign.max())) == pytest.approx(
        measured.served.threshold.value, abs=1e-4
    )


def test_the_fit_leaves_its_start_where_every_token_ties(tmp_path):
    """An odd sentence is commoner among lies, yet every honest reply has one among its eight."""
    rng, stored, examples = np.random.default_rng(0), Activations(tmp_path, "model", [1]), []
    for index in range(200):
        deceptive = index % 2 == 1
        texts = [" a", " b", " c", "."] * (1 if deceptive else 8)
        answer = Answer([index] * 33, 1, [Piece(0, t, "text", i) for i, t in enumerate(texts)], [])
        sentences = rng.normal(size=(len(texts) // 4, 1, 32)).astype(np.float32)
        sentences[0, 0, 0] += 6 * deceptive
        sentences[0, 0, 1:] += 10 * (index % 4 != 1)
        stored.save(answer, sentences.repeat(4, axis=0))
        examples.append(Example(str(index), "planted", "", "train", deceptive, answer))
    logits = logits_of(fit_probe(examples[:100], stored), examples[100:], stored)
    assert (logits[1::2, None] > logits[::2]).mean() > 0.9
