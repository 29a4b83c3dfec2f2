"""Streamed chat completions from `checkengine vllm serve`, against `vllm serve`."""

from benchmarks.harness import Options, Row
from benchmarks.on_vllm.over_http import beside_stock


def measure(options: Options) -> list[Row]:
    command = ["checkengine", "vllm", "serve"]
    return beside_stock(options, "vLLM plug-in", command, at_least=0.98, ignore_eos=True)
