import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.harness import Options
from benchmarks.rows import sweep as benchmark
from checkengine_offline.paper.sweep import sweep_layers
from checkengine_probes.system.errors import CheckEngineError
from tests.support.planted import activations, questions

LABELS, GROUPS, SPLITS = questions(400)
TEST = SPLITS == "test"


@pytest.fixture
def features():
    """Nothing in layer 1, most in layer 3."""
    x = np.stack([activations(800, 32, seed) for seed in range(4)], axis=1)
    shift = x.std(0) * np.random.default_rng(9).normal(size=32)
    x[LABELS] += np.array([0, 0.1, 0.6, 0.15])[:, None] * shift
    return x


def test_finds_the_planted_layer_in_a_float16_memmap(features, tmp_path):
    np.save(tmp_path / "features.npy", features.astype(np.float16))
    stored = np.load(tmp_path / "features.npy", mmap_mode="r")
    sweep = sweep_layers(stored, LABELS, GROUPS, SPLITS)
    result = sweep.result
    assert result.best_layer == 3
    assert result.best.accuracy.low > 0.8
    assert result.layers[0].accuracy.low < result.chance == 0.5
    assert (result.num_train, result.num_validation, result.num_test) == (400, 200, 200)

    assert sweep.weight.dtype == sweep.bias.dtype == torch.float32
    logits = (stored[TEST] * sweep.weight.numpy()).sum(-1) + sweep.bias.numpy()
    for layer, scores in zip(result.layers, logits.T, strict=True):
        assert layer.accuracy.value == pytest.approx(((scores > 0) == LABELS[TEST]).mean())
        assert layer.auroc.value == pytest.approx(roc_auc_score(LABELS[TEST], scores), abs=1e-3)


def test_shuffled_labels_give_chance(features):
    shuffled = np.random.default_rng(0).permutation(LABELS)
    for layer in sweep_layers(features, shuffled, GROUPS, SPLITS).result.layers:
        assert layer.accuracy.low < 0.5 < layer.accuracy.high
        assert layer.auroc.low < 0.5 < layer.auroc.high


def test_test_rows_decide_nothing(features):
    before = sweep_layers(features, LABELS, GROUPS, SPLITS)
    features[TEST, 2] = features[TEST, 2][::-1]  # each row now has the other class's features
    after = sweep_layers(features, LABELS, GROUPS, SPLITS)
    assert torch.equal(before.weight, after.weight)
    assert after.result.best_layer == 3
    assert after.result.best.accuracy.value < 0.2


def test_chance_is_the_larger_class(features):
    kept = ~LABELS | (GROUPS < 100)
    result = sweep_layers(features[kept], LABELS[kept], GROUPS[kept], SPLITS[kept]).result
    assert result.chance == pytest.approx(0.8)


def test_the_benchmarks_two_sides_agree():
    rows = benchmark.measure(Options(quick=True))
    assert [row.outcome for row in rows if "largest gap" in row.work] == ["met", "met"]


def test_bad_rows_are_refused_with_the_cause(features):
    with pytest.raises(CheckEngineError, match="test rows hold 200 honest and 0 deceptive"):
        sweep_layers(features, LABELS & ~TEST, GROUPS, SPLITS)
    with pytest.raises(ValueError, match="is in the train rows and in others"):
        sweep_layers(features, LABELS, GROUPS, np.roll(SPLITS, 1))
    with pytest.raises(ValueError, match="not 'dev'"):
        sweep_layers(features, LABELS, GROUPS, np.where(TEST, "dev", SPLITS))
    with pytest.raises(ValueError, match="799 rows need as many"):
        sweep_layers(features[1:], LABELS, GROUPS, SPLITS)
    features[-1, 1, 0] = np.inf
    with pytest.raises(CheckEngineError, match="layer 2 are not all finite"):
        sweep_layers(features, LABELS, GROUPS, SPLITS)
