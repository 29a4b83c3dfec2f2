"""The benchmarks run and report honestly. No test here depends on a speed."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness import Options, Row, interleave, interval, race
from benchmarks.results import record, table
from benchmarks.rows import arguments, cuda, lookup, one_stream, score, token_cost


def test_contenders_take_turns_in_alternating_order_after_a_warm_up():
    calls = []

    def contender(name):
        return lambda number: calls.append(f"{name}{number}") or calls[-1]

    assert interleave([contender("a"), contender("b")], 2) == [["a1", "a2"], ["b1", "b2"]]
    assert calls == ["a0", "b0", "b1", "a1", "a2", "b2"]


def test_unequal_work_is_refused():
    with pytest.raises(RuntimeError, match="unequal work"):
        race([lambda _: 5, lambda number: 5 - (number == 2)], 2)


def test_of_few_rounds_a_target_is_met_only_if_every_round_meets_it():
    rounds = [[2, 3, 4], [1, 3, 4], [1, 1, 4]]
    outcomes = [Row("Work", samples=samples, at_least=2).outcome for samples in rounds]
    assert outcomes == ["met", "not resolved", "missed"]


def test_many_rounds_narrow_the_interval_as_the_sign_test_allows():
    assert interval(range(1, 9)) == (1, 8)
    assert interval(range(30, 0, -1)) == (10, 21)
    assert Row("Work", samples=[1] * 9 + [3] * 21, at_least=2).outcome == "met"
    assert Row("Work", samples=[1] * 10 + [3] * 20, at_least=2).outcome == "not resolved"


def test_a_run_replaces_its_own_entry_and_shows_what_it_missed(tmp_path):
    file = tmp_path / "results.json"
    slow = Row("Slow", "tokens/s", [3, 8, 30], "acme/7b", "peer", [2, 2, 20], at_least=2)
    record(file, "help", Options(), [Row("Stale", "s", [1])], 1)
    record(file, "score", Options(), [slow, Row("GPU", not_measured="no GPU")], 1)
    subprocess.run(
        [sys.executable, "-m", "benchmarks", "help", "--quick", f"--out={file}"], check=True
    )
    printed = table(json.loads(file.read_text())["benchmarks"].values())
    assert "Stale" not in printed
    assert "`checkengine --help`" in printed
    assert (
        "| 8 tokens/s (3–30) | peer: 2 (2–20) | 1.5 (1.5–4) | at least 2×: **missed** |" in printed
    )
    assert "not measured: no GPU" in printed


@pytest.mark.parametrize("benchmark", [arguments, lookup, one_stream, score, token_cost])
def test_a_benchmark_runs_on_a_tiny_model(benchmark, qwen_model):
    rows = benchmark.measure(Options(qwen_model, quick=True))
    assert rows
    assert all(min(row.samples) > 0 and row.model == qwen_model for row in rows)


def test_the_gpu_benchmark_runs_on_any_device_and_counts_only_real_transfers(qwen_model):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(qwen_model, device_map=device)
    *speeds, transfers = cuda.compare(model.requires_grad_(False), Options(quick=True))
    assert [len(row.ratios) for row in speeds] == [1, 1]
    assert transfers.outcome == ("met" if device == "cuda" else "missed")
