"""Runs `checkengine vllm serve`, or `vllm serve` itself, on a free loopback port."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.serving import ServedByProcess, chunks_of, stop, wait_for
from checkengine_probes.engines.vllm.environment import ALWAYS, ON_CPU, ON_ONE_NODE

PLUGIN, STOCK = ["checkengine", "vllm"], ["benchmarks.on_vllm.stock_cli"]
CONTEXT = 512
FLAGS = [
    *("--dtype=float32", "--enforce-eager", f"--max-model-len={CONTEXT}", "--block-size=32"),
    *("--kv-cache-memory-bytes=268435456", "--gpu-memory-utilization=0.1"),
    *(
        "--max-num-batched-tokens=256",
        "--max-num-seqs=16",
        "--served-model-name=tiny",
        "--host=127.0.0.1",
    ),
]


@contextmanager
def serving(command, model, *flags, key=None):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, headers = f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {key}"} if key else {}
    with (
        tempfile.TemporaryDirectory() as folder,
        httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client,
    ):
        log = Path(folder, "serve.log")
        env = ALWAYS | ON_CPU | ON_ONE_NODE | {"CHECKENGINE_EVENT_LOG": f"{folder}/events.db"}
        arguments = [*command, "serve", model, *FLAGS, f"--port={port}", *map(str, flags)]
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                env=os.environ | env,
                stdout=output,
                stderr=output,
            )

        def is_ready():
            assert process.poll() is None, log.read_text()
            with suppress(httpx.ConnectError):
                return client.get("/health").is_success

        try:
            wait_for(is_ready, 400)
            yield ServedByProcess(url, client, process, log)
        finally:
            stop(process)


def post(served, path, **body):
    """The response's JSON or, for a stream, the list of its events."""
    response = served.client.post(path, json={"model": "tiny"} | body)
    assert response.status_code == 200, response.text
    return list(chunks_of(response.text.split("\n"))) if body.get("stream") else response.json()


def chat(served, question="Hi", **body):
    messages = [{"role": "user", "content": question}]
    return post(served, "/v1/chat/completions", **{"messages": messages, "temperature": 0} | body)


def metrics(served):
    """A function from a name to the sum of its series, as they are now."""
    families = list(text_string_to_metric_families(served.client.get("/metrics").text))
    assert len({family.name for family in families}) == len(families)
    samples = [sample for family in families for sample in family.samples]
    return lambda name: sum(sample.value for sample in samples if sample.name == name)


def of_choice(chunks, index=0):
    return [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]


def joined(choices, field="content"):
    return "".join(choice["delta"].get(field) or "" for choice in choices)
