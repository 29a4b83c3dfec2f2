"""Runs the real service on a free loopback port: in a thread, or as `checkengine serve`.

with serve_in_thread(qwen_bundle, on_flag="block", store_text="all") as served:
    served.client.post("/generate", json={"prompt": "Hi", "max_tokens": 5})

with serve_in_subprocess(qwen_bundle, "--on-flag", "block", env={...}) as served:
    served.process.terminate()
"""

import asyncio
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.serving import Served, client_of
from benchmarks.serving import chunks_of as chunks_of
from benchmarks.serving import serve_in_subprocess as serve_in_subprocess
from benchmarks.serving import stop as stop
from benchmarks.serving import wait_for as wait_for
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.monitor.startup import open_monitor
from checkengine_service.http.listener import listen, url_of
from checkengine_service.server import Server
from checkengine_service.service import Service
from checkengine_service.settings.operations import OperationsSettings
from checkengine_service.settings.server import ServerSettings
from tests.support.models import FLOAT32


@dataclass
class ServedInThread(Served):
    service: Service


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
                with client_of(url) as client:
                    yield ServedInThread(url, client, server.service)
            finally:
                server.should_exit = True
            running.result()
