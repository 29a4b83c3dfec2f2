"""Runs the real service on a free loopback port: in a thread, or as `checkengine serve`.

with serve_in_thread(qwen_bundle, on_flag="block", store_text="all") as served:
    served.client.post("/generate", json={"prompt": "Hi", "max_tokens": 5})

with serve_in_subprocess(qwen_bundle, "--on-flag", "block", env={...}) as served:
    served.process.terminate()
"""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.monitor.startup import open_monitor
from checkengine_service.http.listener import listen, url_of
from checkengine_service.server import Server
from checkengine_service.service import Service
from checkengine_service.settings.operations import OperationsSettings
from checkengine_service.settings.server import ServerSettings
from tests.support.models import FLOAT32


@dataclass
class Served:
    url: str
    client: httpx.Client
    service: Service | None = None  # in a thread
    process: subprocess.Popen | None = None  # this and the next as a subprocess
    log: Path | None = None

    @property
    def port(self):
        return httpx.URL(self.url).port


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def chunks_of(lines):
    """The decoded server-sent events in `response.iter_lines()`, without the final [DONE]."""
    for line in lines:
        if line.startswith("data: ") and line != "data: [DONE]":
            yield json.loads(line.removeprefix("data: "))


@contextmanager
def serve_in_thread(source, *, wait=True, **settings):
    """`source` is a bundle's folder, a `Monitor`, or an async function that gives one.

    `settings` are fields of `ServerSettings` and of `OperationsSettings`.
    """

    async def load():
        if isinstance(source, Monitor):
            return source
        return await (source() if callable(source) else open_monitor(None, Path(source), FLOAT32))

    ours = {name: settings.pop(name) for name in ServerSettings.model_fields if name in settings}
    ours = ServerSettings(**{"port": 0, "drain_seconds": 5} | ours)
    with tempfile.TemporaryDirectory() as folder, listen(ours) as listener:
        operations = OperationsSettings(**{"event_log": Path(folder, "events.db")} | settings)
        server, url = Server(Service(ours, operations, "transformers")), url_of(listener)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(asyncio.run, server.serve_model(listener, load))
            try:
                wait_for(lambda: running.done() or (server.service.loaded or not wait))
                assert not running.done(), running.result()
                with _client(url) as client:
                    yield Served(url, client, service=server.service)
            finally:
                server.should_exit = True
            running.result()


@contextmanager
def serve_in_subprocess(bundle, *arguments, env=None, wait=True, module="checkengine"):
    """`bundle` may be None. Without `wait`, it yields once the port is open."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "serve.log")
        variables = {"CHECKENGINE_PORT": "0", "CHECKENGINE_EVENT_LOG": f"{folder}/events.db"}
        variables |= {"CHECKENGINE_DTYPE": "float32"}
        variables |= {"CHECKENGINE_BUNDLE": str(bundle)} if bundle else {}
        command = [sys.executable, "-m", module, "serve", *map(str, arguments)]
        with log.open("w") as output:
            process = subprocess.Popen(
                command, env=os.environ | variables | (env or {}), stdout=output, stderr=output
            )

        def announced():
            found = re.search(
                rf"{'Serving .*' if wait else 'Listening'} on (http://[^\s,]+)", log.read_text()
            )
            assert found or process.poll() is None, log.read_text()
            return found

        try:
            url = wait_for(announced, 400)[1]
            with _client(url) as client:
                yield Served(url, client, process=process, log=log)
        finally:
            stop(process)


def stop(process):
    """Ask a process to end, and kill it if it has not after a minute."""
    process.terminate()
    try:
        process.wait(60)
    finally:
        process.kill()


def _client(url):
    return httpx.Client(base_url=url, timeout=120, trust_env=False)
