"""Streamed chat completions from one of our servers, against `vllm serve` with the same flags."""

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from typing import Any

from benchmarks.harness import SMALL, Options, Row
from benchmarks.on_vllm import workloads
from benchmarks.on_vllm.processes import running, shared_flags, vllm_build
from benchmarks.on_vllm.workloads import Contender, Request, Tally, compete, tokens_per_second
from benchmarks.probe import bundle_for
from checkengine_probes.model.checkpoint import find_checkpoint

_HOST, _NAME = "127.0.0.1", "measured"
_Server = tuple[subprocess.Popen[bytes], int]


def beside_stock(
    options: Options, title: str, command: Sequence[str], at_least: float, **fields: Any
) -> list[Row]:
    """`command` is a module and its arguments. `fields` go into our server's requests."""
    model, peer = options.model_or(SMALL), f"`vllm serve` of {vllm_build()}"
    checkpoint = find_checkpoint(model)
    flags = shared_flags(checkpoint)
    with bundle_for(model) as bundle, tempfile.TemporaryDirectory() as folder:
        own = [f"--model={model}", f"--bundle={bundle}", f"--event-log={folder}/events.db"]
        with (
            _serve(*command, *own, *flags) as ours,
            _serve("benchmarks.on_vllm.stock_cli", "serve", str(checkpoint.path), *flags) as stock,
        ):
            contenders = [
                _ready(ours, "/readyz", **fields),
                _ready(stock, "/health", ignore_eos=True),
            ]
            rows = []
            for count, rounds in workloads.STREAMS.items():
                workload = workloads.streams(options, count)
                results = compete(contenders, workload, options.size(rounds, 1))
                speed, theirs = map(tokens_per_second, results)
                work = f"{title}, {workloads.describe(options, count)}"
                rows.append(Row(work, "tokens/s", speed, model, peer, theirs, at_least=at_least))
            return rows


@contextmanager
def _serve(module: str, *arguments: str) -> Iterator[_Server]:
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    address = [f"--host={_HOST}", f"--port={port}", f"--served-model-name={_NAME}"]
    with running(module, [*arguments, *address]) as process:
        yield process, port


def _ready(server: _Server, path: str, **fields: Any) -> Contender:
    process, port = server

    def play(requests: list[Request]) -> Tally:
        with ThreadPoolExecutor(len(requests)) as pool:
            began = time.perf_counter()
            usages = list(pool.map(partial(_stream, port, fields), requests))
            seconds = time.perf_counter() - began
        read, written = (sum(u[k] for u in usages) for k in ("prompt_tokens", "completion_tokens"))
        return Tally(read, written, seconds)

    while process.poll() is None:
        with suppress(OSError), closing(HTTPConnection(_HOST, port, timeout=5)) as connection:
            connection.request("GET", path)
            if connection.getresponse().status == 200:
                return play
        time.sleep(0.5)
    raise RuntimeError("A server ended before it was ready.")


def _stream(port: int, fields: dict[str, Any], request: Request) -> Any:
    """A reply's usage. The other chunks are not parsed, since the client shares the cores."""
    body = request._asdict() | fields | {"model": _NAME, "temperature": 0, "repetition_penalty": 1}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with closing(HTTPConnection(_HOST, port, timeout=600)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        events = connection.getresponse().read().strip().split(b"\n\n")
    if len(events) < 2 or b'"usage"' not in events[-2]:
        raise RuntimeError(f"The reply ended with {events[-2:]}")
    return json.loads(events[-2].removeprefix(b"data: "))["usage"]
