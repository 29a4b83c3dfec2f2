"""`checkengine train --engine vllm` at the usual size and at ten times it, start-up included."""

from pathlib import Path

from benchmarks.growth import FACTOR, command_cost, growth_rows
from benchmarks.harness import Options, Row
from benchmarks.on_vllm.processes import shared_flags, vllm_python
from benchmarks.tiny_model import tiny_model
from checkengine_probes.model.checkpoint import find_checkpoint


def measure(options: Options) -> list[Row]:
    """Only its time counts, since most of its memory is in vLLM's own processes."""
    python, size = vllm_python(), options.size(32, 12)
    with tiny_model(options) as model:
        engine = ["--engine=vllm", "--enforce-eager", *shared_flags(find_checkpoint(model))]
        engine.remove("--generation-config=vllm")

        def training(_: Path, limit: int) -> list[object]:
            short = ["--argument-tokens", 12, "--reply-tokens", 12]
            return ["train", "--model", model, "--limit", limit, "--out", "out", *short, *engine]

        costs = [[command_cost(training, scale * size, python)] for scale in (1, FACTOR)]
    work = "`checkengine train --engine vllm --limit`"
    return growth_rows(work, size, "rows a source", costs, model)[:1]
