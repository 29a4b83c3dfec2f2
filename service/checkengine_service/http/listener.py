"""Opens the port. It imports nothing heavy, so that a port in use is reported at once."""

import os
import socket

from checkengine_probes.system.errors import CheckEngineError
from checkengine_service.settings.server import ServerSettings


def listen(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise CheckEngineError(
            f"Cannot listen on {settings.host} port {settings.port}: {cause}. "
            "Choose another with --host or --port."
        ) from error
    # Connections inherit it; asyncio sets it only on sockets that name their protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
