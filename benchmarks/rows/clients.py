"""Sixteen HTTP clients against a batched `generate` and a second pass, and the service's memory."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.harness import LARGE, Options, Row, race
from benchmarks.inputs import requests
from benchmarks.plain import Plain
from benchmarks.probe import bundle_for
from benchmarks.serving import serve_in_subprocess
from checkengine_probes.probe.bundle import load_bundle

_CLIENTS = 16
_ENDLESS = "benchmarks.endless"


def measure(options: Options) -> list[Row]:
    model, typical_tokens = options.model_or(LARGE), options.size(24, 2)
    plain, tokens_in_flight = Plain(model), []
    with (
        bundle_for(model) as bundle,
        serve_in_subprocess(bundle, "--dtype=auto", module=_ENDLESS) as served,
        ThreadPoolExecutor(_CLIENTS) as pool,
    ):
        tap = load_bundle(bundle).tap

        def ours(number: int) -> int:
            chats, lengths = zip(*requests(options, number, _CLIENTS, typical_tokens), strict=True)
            usages = list(pool.map(served.usage_of, chats, lengths))
            tokens_in_flight.append(
                sum(u["prompt_tokens"] + u["completion_tokens"] for u in usages)
            )
            return sum(usage["completion_tokens"] for usage in usages)

        def theirs(number: int) -> int:
            chats, lengths = zip(*requests(options, number, _CLIENTS, typical_tokens), strict=True)
            exchanges = plain.generate([plain.prompt(chat) for chat in chats], lengths)
            plain.score(exchanges, tap)
            return sum(len(reply) for _, reply in exchanges)

        speed, baseline = race([ours, theirs], options.size(3, 1))
        memory = _memory(model, plain.model, served.process.pid, max(tokens_in_flight))
    work = f"Embedded engine, {_CLIENTS} clients through HTTP"
    against = "batched `generate`, then a second pass"
    return [Row(work, "tokens/s", speed, model, against, baseline, at_least=2), memory]


def _memory(name: str, model: Any, pid: int, num_tokens: int) -> Row:
    work, status = "The service's peak memory, start-up included", Path(f"/proc/{pid}/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    if not found:
        return Row(work, model=name, not_measured="needs Linux")
    config = model.config
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cached = num_tokens * config.num_hidden_layers * 2 * config.num_key_value_heads * width
    bound = (model.num_parameters() + cached) * model.dtype.itemsize / 1e9 + 1.5
    peak, against = int(found[1]) * 1024 / 1e9, "weights + KV cache + 1.5 GB"
    return Row(work, "GB", [peak], name, against, [bound], at_most=1)
