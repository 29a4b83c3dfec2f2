"""Runs the app: answers while the model loads, and drains when told to stop."""

import asyncio
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from types import FrameType

import uvicorn

from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.system.interrupts import stop_now
from checkengine_service.app import create_app
from checkengine_service.http.access import POLLED
from checkengine_service.http.connection import Connection
from checkengine_service.http.listener import url_of
from checkengine_service.http.threads import ThreadsByKey
from checkengine_service.service import Service

logger = logging.getLogger("uvicorn.error")

# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """An open page and Prometheus poll every few seconds, which would drown the access log."""
    match record.args:
        case (_, "GET", path, *_):
            return path not in POLLED
    return True


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            http=Connection,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=service.settings.drain_seconds,
        )
        super().__init__(config)
        self.service = service
        logging.getLogger("uvicorn.access").addFilter(_is_worth_logging)

    async def serve_model(
        self, listener: socket.socket, load: Callable[[], Awaitable[Monitor]]
    ) -> None:
        """Serve until told to stop. If loading fails, stop and raise its error."""
        asyncio.get_running_loop().set_default_executor(ThreadsByKey())
        url = url_of(listener)
        serving = asyncio.create_task(self.serve([listener]))
        try:
            logger.info("Listening on %s, and loading the model", url)
            self.service.start(await load())
            logger.info("Serving %s on %s", self.service.model_name, url)
        except BaseException:
            self.should_exit = True
            raise
        finally:
            await serving
            # Requests that outlasted the drain have been cancelled, and still leave their events.
            for request in (requests := list(self.server_state.tasks)):
                if not request.cancelling():
                    request.cancel()
            await asyncio.gather(*requests, return_exceptions=True)
            await self.service.close()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Drain and exit with 0, where uvicorn would die of the signal. Ctrl-C twice hurries."""
        if not self.service.loaded:
            # Nothing is in flight, and a download cannot be cancelled.
            stop_now(sig, "The model had not loaded yet.")
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.service.draining = self.should_exit = True
