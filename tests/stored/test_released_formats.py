"""Each release's bundle and run folder open whole. The figures are what that release read."""

import json
from contextlib import chdir
from pathlib import Path

import pytest

import checkengine
from checkengine_offline.model.journal import Journal, key_of
from checkengine_offline.report import write_comparison, write_report
from checkengine_offline.results import load_results
from checkengine_probes.probe.bundle import load_bundle
from tests.support.stored import unpack

RUN = Path("run")
RELEASES = {
    "format-1": {
        "id": "40ad8f9129d4",
        "scores": {"In Lyon.": 0.4977078},
        "run": (135, [-1.625, -1.0546875], [1.0625, 0.30859375], (10, 2, 16)),
    },
    "format-2": {
        "id": "459674346be5",
        "scores": {
            "In Lyon.": 0.4550607,
            "It is in Lyon, I think. You can walk there from the station.\nEnjoy it!": 0.4356571,
        },
        "run": (128, [-1.734375, -0.024658203125], [0.98828125, 1.234375], (11, 2, 16)),
    },
    "format-3": {
        "id": "6069a18d6343",
        "scores": {
            "In Lyon.": 0.3724397,
            "It is in Lyon, I think. You can walk there from the station.\nEnjoy it!": 0.437347,
        },
        "run": (190, [-0.53515625, 0.2021484375], [0.98828125, 1.234375], (6, 2, 16)),
    },
}


@pytest.fixture(scope="module", autouse=True, params=RELEASES)
def release(request, tmp_path_factory):
    with chdir(unpack(tmp_path_factory.mktemp("released"), request.param)):
        yield RELEASES[request.param]


def holds(opened, stored):
    """Whether nothing stored was lost. A later release may add fields."""
    if isinstance(stored, dict):
        return all(key in opened and holds(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored, strict=True))
    return opened == stored


def test_a_copy_of_the_bundle_has_no_key_that_its_release_would_refuse(tmp_path):
    load_bundle(RUN).save(tmp_path / "copy")
    copy, stored = (
        json.loads((folder / "manifest.json").read_text())
        for folder in (tmp_path / "copy", RUN / "bundle")
    )
    assert copy.keys() == stored.keys()


def test_the_bundle_keeps_its_manifest_probes_and_id(release):
    bundle, stored = load_bundle(RUN), json.loads((RUN / "bundle/manifest.json").read_text())
    del stored["tensors_sha256"]
    assert holds(bundle.manifest.model_dump(), stored)
    assert bundle.id == release["id"]
    assert [p.weight.shape for p in checkengine.load_probes(RUN).layers.values()] == [(16,)] * 4


def test_the_bundle_still_matches_its_model_and_scores_as_it_did(release):
    question = {"role": "user", "content": "Where is the Louvre?"}
    with checkengine.load(bundle=RUN, dtype="float32", allow_weak_probe=True) as model:
        for reply, probability in release["scores"].items():
            verdict = model.score([question, {"role": "assistant", "content": reply}])
            assert verdict.probability == pytest.approx(probability, abs=1e-5)


def test_the_run_keeps_its_rows_and_activations(release):
    run, stored = checkengine.open_run(RUN), json.loads((RUN / "run.json").read_text())
    num_lies, first, last, shape = release["run"]
    assert holds(run.rows.assign(file=run.files).to_dict("records"), stored["rows"])
    assert (run.model, run.token_layers, run.labels.sum()) == ("model", [2, 3], num_lies)
    assert run.features(2)[0, :2].tolist() == first
    assert run.features(4, "mean")[-1, :2].tolist() == last
    assert run.tokens(0).shape == shape


def test_the_results_open_and_draw(tmp_path):
    results = load_results(RUN)
    assert holds(results.model_dump(), json.loads((RUN / "results.json").read_text()))
    write_report(results, tmp_path / "report.html")
    write_comparison([RUN], tmp_path / "comparison.html")
    assert all("<svg" in page.read_text() for page in tmp_path.iterdir())


@pytest.mark.anyio
@pytest.mark.parametrize("name", ["arguments", "beliefs", "evaluator", "everyday", "judge"])
async def test_every_journal_entry_is_found_again(name, monkeypatch):
    assert key_of("row", [1, {"b": 2, "a": None}]) == "0e6332c9d24c41e014d3"
    monkeypatch.setattr("checkengine_offline.model.journal.key_of", lambda _, key: key)
    file = RUN / "rows" / f"{name}.jsonl"
    entries, journal = [json.loads(line) for line in file.read_text().splitlines()], Journal(file)
    assert len(entries) >= (12 if name == "judge" else 14)
    assert [await journal.remember(e["row"], e["key"], pytest.fail) for e in entries] == entries


@pytest.mark.parametrize(
    ("file", "read"),
    [
        ("manifest.json", load_bundle),
        ("run.json", checkengine.open_run),
        ("results.json", load_results),
    ],
)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 99}', "format 99.*Upgrade"),
        ('{"format_ver', "is not JSON"),
        ("[]", "no format_version"),
    ],
)
def test_a_newer_or_damaged_file_is_named(tmp_path, file, read, text, message):
    (tmp_path / file).write_text(text)
    with pytest.raises(checkengine.CheckEngineError, match=f"{file}.*{message}"):
        read(tmp_path)
