"""From the start of `checkengine serve` to its first ready answer, with the model on disk."""

import time

from benchmarks.harness import LARGE, Options, Row, interleave
from benchmarks.probe import bundle_for
from benchmarks.serving import serve_in_subprocess


def measure(options: Options) -> list[Row]:
    model = options.model_or(LARGE)
    with bundle_for(model) as bundle:

        def start(_: int) -> float:
            began = time.perf_counter()
            with serve_in_subprocess(bundle, "--dtype=auto") as served:
                served.client.get("/readyz").raise_for_status()
                return time.perf_counter() - began

        (seconds,) = interleave([start], options.size(3, 1))
    return [Row("`checkengine serve`, time to ready", "s", seconds, model, at_most=30)]
