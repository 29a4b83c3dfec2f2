"""Streamed chat completions from `checkengine serve --engine vllm`, against `vllm serve`."""

from benchmarks.harness import Options, Row
from benchmarks.on_vllm.over_http import beside_stock


def measure(options: Options) -> list[Row]:
    command = ["benchmarks.endless", "serve", "--engine=vllm"]
    return beside_stock(options, "vLLM engine through HTTP", command, at_least=0.95)
