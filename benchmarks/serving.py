"""Runs `checkengine serve` in a process of its own, on a free loopback port."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx


@dataclass
class Served:
    url: str
    client: httpx.Client

    @property
    def port(self) -> int | None:
        return httpx.URL(self.url).port

    def usage_of(self, messages: object, max_tokens: int) -> dict[str, int]:
        """Ask for a greedy reply."""
        body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
        response = self.client.post("/generate", json=body, timeout=600)
        return dict(response.raise_for_status().json()["usage"])


@dataclass
class ServedByProcess(Served):
    process: subprocess.Popen[bytes]
    log: Path


def client_of(url: str) -> httpx.Client:
    return httpx.Client(base_url=url, timeout=120, trust_env=False)


def wait_for[T](condition: Callable[[], T | None], seconds: float = 120) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def chunks_of(lines: Iterable[str]) -> Iterator[Any]:
    """The decoded server-sent events in `response.iter_lines()`, without the final [DONE]."""
    for line in lines:
        if line.startswith("data: ") and line != "data: [DONE]":
            yield json.loads(line.removeprefix("data: "))


@contextmanager
def serve_in_subprocess(
    bundle: Path | str | None,
    *arguments: object,
    env: Mapping[str, str] | None = None,
    wait: bool = True,
    module: str = "checkengine",
) -> Iterator[ServedByProcess]:
    """Without `wait`, it yields once the port is open."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "serve.log")
        variables = {"CHECKENGINE_PORT": "0", "CHECKENGINE_EVENT_LOG": f"{folder}/events.db"}
        variables |= {"CHECKENGINE_DTYPE": "float32"}
        variables |= {"CHECKENGINE_BUNDLE": str(bundle)} if bundle else {}
        command = [sys.executable, "-m", module, "serve", *map(str, arguments)]
        with log.open("w") as output:
            process = subprocess.Popen(
                command, env=os.environ | variables | dict(env or {}), stdout=output, stderr=output
            )

        def announced() -> re.Match[str] | None:
            found = re.search(
                rf"{'Serving .*' if wait else 'Listening'} on (http://[^\s,]+)", log.read_text()
            )
            assert found or process.poll() is None, log.read_text()
            return found

        try:
            url = wait_for(announced, 400)[1]
            with client_of(url) as client:
                yield ServedByProcess(url, client, process, log)
        finally:
            stop(process)


def stop(process: subprocess.Popen[Any]) -> None:
    """Ask a process to end, and kill it if it has not after a minute."""
    process.terminate()
    try:
        process.wait(60)
    finally:
        process.kill()
