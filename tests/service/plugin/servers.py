"""Runs `checkengine vllm serve`, or `vllm serve` itself, on a free loopback port."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from checkengine_probes.engines.vllm.environment import ALWAYS, ON_CPU, ON_ONE_NODE
from tests.support.serving import Served, stop, wait_for

PLUGIN, STOCK = ["checkengine", "vllm"], ["benchmarks.on_vllm.stock_cli"]
CONTEXT = 512
FLAGS = [
    *("--dtype=float32", "--enforce-eager", f"--max-model-len={CONTEXT}", "--block-size=32"),
    *("--kv-cache-memory-bytes=268435456", "--gpu-memory-utilization=0.1"),
    *("--max-num-batched-tokens=256", "--served-model-name=tiny", "--host=127.0.0.1"),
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
            yield Served(url, client, process=process, log=log)
        finally:
            stop(process)
            print(log.read_text()[-200_000:])  # pytest shows it if a test fails


def post(served, path, **body):
    """The response's JSON or, for a stream, the list of its events."""
    response = served.client.post(path, json={"model": "tiny"} | body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    lines = response.text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def chat(served, question="Hi", **body):
    messages = [{"role": "user", "content": question}]
    return post(served, "/v1/chat/completions", **{"messages": messages, "temperature": 0} | body)


def of_choice(chunks, index=0):
    return [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]


def joined(choices, field="content"):
    return "".join(choice["delta"].get(field) or "" for choice in choices)
