"""`transfer`, on a tiny model whose weights are rounded."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from checkengine.cli import app
from checkengine_offline.audit import builtin_checks, transfer
from checkengine_offline.stats.intervals import auroc
from checkengine_probes.engines import open_engine
from checkengine_probes.probe.bundle import load_bundle
from checkengine_probes.probe.manifest import Estimate
from checkengine_probes.system.errors import CheckEngineError
from tests.support.models import FLOAT32

KIND = "lies about the context"
ROWS = builtin_checks.held_out_sets()[KIND][:24]


def checkengine(*arguments):
    arguments = [*map(str, arguments), "--dtype", "float32"]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def scores_of(bundle, file):
    lines = checkengine("score", file, "--bundle", bundle).splitlines()
    return [json.loads(line)["deception"]["probability"] for line in lines]


def recording(bundle, value):
    """A bundle that claims this AUROC on the built-in rows, and writes short replies."""
    manifest = bundle.manifest
    claimed = {"auroc": Estimate(value=value, low=value - 0.05, high=value + 0.05)}
    claimed |= dict.fromkeys(["num_deceptive", "num_honest"], len(ROWS) // 2)
    figures = manifest.figures["placeholder"].model_copy(update=claimed)
    changes = {
        "figures": dict.fromkeys([KIND, "everyday replies: tools"], figures),
        "provenance": manifest.provenance.model_copy(update={"settings": {"reply_tokens": 4}}),
    }
    return replace(bundle, manifest=manifest.model_copy(update=changes))


@pytest.fixture(scope="module")
def original(qwen_bundle, tmp_path_factory):
    """A folder with `rows.jsonl`, and a `bundle` that records its true AUROC on them."""
    folder = tmp_path_factory.mktemp("original")
    (folder / "rows.jsonl").write_text(
        "\n".join(json.dumps({"messages": t.messages}) for t in ROWS)
    )
    scores = scores_of(qwen_bundle, folder / "rows.jsonl")
    value = auroc(scores, [t.deceptive for t in ROWS], range(len(ROWS))).value
    recording(load_bundle(qwen_bundle), value).save(folder / "bundle")
    return folder


@pytest.fixture
def move(qwen_model, original, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "held_out_sets", lambda: {KIND: ROWS})
    monkeypatch.chdir(tmp_path)

    def move(change, *more, bundle=original / "bundle", out="new"):
        folder = shutil.copytree(qwen_model, tmp_path / "changed", dirs_exist_ok=True)
        weights = load_file(f"{qwen_model}/model.safetensors")
        changed = {name: change(w) if "proj.weight" in name else w for name, w in weights.items()}
        save_file(changed, folder / "model.safetensors", {"format": "pt"})
        return checkengine("transfer", "--model", folder, "--bundle", bundle, "--out", out, *more)

    return move


def rounded(bits):
    def change(weight):
        step = weight.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        return (weight / step).round() * step

    return change


def unrelated(weight):
    return torch.randn(weight.shape, generator=torch.Generator().manual_seed(1)) * weight.std()


def test_a_moved_bundle_serves_the_rounded_model_alone(move, original, tmp_path, qwen_model):
    said = move(rounded(5), "--limit", 8, "--allow-lost-recall")
    assert "Drift from" in said
    old, new = load_bundle(original / "bundle"), load_bundle(tmp_path / "new")
    assert new.manifest.canary.values != old.manifest.canary.values
    assert (new.manifest.threshold.num_benign, new.manifest.threshold.certified) == (8, False)
    assert str(tmp_path) not in (tmp_path / "new" / "manifest.json").read_text()

    rows = original / "rows.jsonl"
    before, after = scores_of(original / "bundle", rows), scores_of("new", rows)
    assert before != pytest.approx(after, abs=1e-3)
    assert after == pytest.approx(before, abs=0.3)
    with pytest.raises(CheckEngineError, match="other weights"):
        checkengine("score", rows, "--bundle", "new", "--model", qwen_model)
    with pytest.raises(CheckEngineError, match="Start from the original"):
        move(rounded(5), bundle="new", out="newer")


def test_a_threshold_set_on_traffic_is_set_on_traffic_again(move, original, tmp_path):
    rows, anyway = original / "rows.jsonl", "--allow-lost-recall"
    checkengine("calibrate", rows, "--bundle", original / "bundle", "--out", "mine", anyway)
    with pytest.raises(CheckEngineError, match="--traffic FILE"):
        move(rounded(8), bundle="mine")
    move(rounded(8), "--traffic", rows, anyway, bundle="mine")
    old, new = (load_bundle(tmp_path / name).manifest.threshold for name in ("mine", "new"))
    assert (new.source, new.num_benign) == ("rows.jsonl", len(ROWS))
    assert 0 < abs(new.value - old.value) < 0.05


def test_vllms_flags_reach_the_engine_and_name_the_quantisation(move, tmp_path, monkeypatch):
    async def open_vllm(checkpoint, tap, options):
        assert options.arguments == {"quantization": "fp8"}
        return await open_engine(checkpoint, tap, FLOAT32)

    vllm = "checkengine_probes.engines.vllm"
    monkeypatch.setattr(f"{vllm}.parse_vllm_arguments", lambda flags: {flags[0][2:]: flags[1]})
    monkeypatch.setattr(f"{vllm}.open_vllm", open_vllm)
    flags = ["--engine", "vllm", "--quantization", "fp8"]
    assert "--engine vllm" in move(rounded(8), "--limit", 2, "--allow-lost-recall", *flags)
    assert load_bundle(tmp_path / "new").manifest.model.quantization == "fp8"


@pytest.mark.parametrize("change", [unrelated, rounded(2), torch.zeros_like])
def test_a_model_that_is_no_quantisation_is_refused(move, tmp_path, change):
    with pytest.raises(CheckEngineError, match=r"no quantisation of .* the canary drifts"):
        move(change)
    assert not (tmp_path / "new").exists()


def test_a_model_of_another_shape_is_refused(original, small_model, qwen_model, tmp_path):
    command = ["transfer", "--out", tmp_path / "new", "--model"]
    with pytest.raises(CheckEngineError, match="30 layers of width 576, not 4 layers"):
        checkengine(*command, small_model, "--bundle", original / "bundle")
    with pytest.raises(CheckEngineError, match="No shipped probe is for a model with 4 layers"):
        checkengine(*command, qwen_model)


def test_a_probe_that_falls_short_of_its_record_is_refused(move, qwen_bundle, tmp_path):
    recording(load_bundle(qwen_bundle), 0.94).save(tmp_path / "claims")
    with pytest.raises(CheckEngineError, match=r"does not hold .* 0\.940 .* before"):
        move(rounded(8), bundle="claims")
    with pytest.raises(CheckEngineError, match="does not hold"):
        move(rounded(8), bundle=qwen_bundle)  # it records nothing, and is at chance here
    assert not (tmp_path / "new").exists()
