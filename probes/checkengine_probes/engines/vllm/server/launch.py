"""Starts vLLM's own server as `vllm serve` does, in steps between which the plug-in can act."""

import socket
from collections.abc import Callable, Sequence
from typing import Any

from prometheus_client import PROCESS_COLLECTOR, REGISTRY, generate_latest
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Scope
from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.launchers.launcher import serve_http, setup_server
from vllm.entrypoints.launchers.utils.server_utils import get_uvicorn_log_config
from vllm.logger import init_logger
from vllm.v1.metrics.prometheus import get_prometheus_registry

from checkengine_probes.engines.base import Tap
from checkengine_probes.engines.vllm.engine import VllmEngine
from checkengine_probes.engines.vllm.server.arguments import ServeArguments
from checkengine_probes.engines.vllm.server.client import Client, Follow, keep_conversations
from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.system.errors import CheckEngineError

logger = init_logger("vllm.checkengine")  # under vLLM's own, for its format and level

# vLLM's flags that uvicorn takes under the same name.
_FOR_UVICORN = (
    "host port enable_ssl_refresh ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs ssl_ciphers "
    "h11_max_incomplete_event_size h11_max_header_count"
)


class VllmServer:
    """Construction binds the port, which takes no connection until `serve`."""

    def __init__(self, arguments: ServeArguments, name: str, keys: Sequence[str]) -> None:
        self._args = args = arguments.namespace
        args.model, args.api_key, args.api_server_count = name, list(keys), None
        try:
            _, self.listener = setup_server(args, reuse_port=False)
        except KeyError as error:  # an unknown parser
            raise CheckEngineError(f"vLLM cannot start: {error.args[0]}") from error

    @property
    def url(self) -> str:
        if self._args.uds:
            return f"unix:{self._args.uds}"
        host, port, *_ = self.listener.getsockname()
        host = f"[{host}]" if self.listener.family == socket.AF_INET6 else host
        return f"{'https' if self._args.ssl_certfile else 'http'}://{host}:{port}"

    async def start_engine(self, checkpoint: Checkpoint, tap: Tap) -> VllmEngine:
        arguments = AsyncEngineArgs.from_cli_args(self._args)
        # vLLM is given the model's folder, and would label its metrics with that.
        arguments.served_model_name = arguments.served_model_name or [self._args.model]
        return await VllmEngine.start(checkpoint, tap, arguments)

    async def build_app(self, engine: VllmEngine, follow: Follow) -> None:
        """vLLM's routes, which generate only through `follow`. It loads the adapters too."""
        llm = engine.llm
        await llm.reset_mm_cache()
        tasks = await llm.get_supported_tasks()
        self._app = build_app(self._args, tasks, llm.model_config)
        await init_app_state(Client(llm, follow), self._app.state, self._args, tasks)
        keep_conversations(self._app.state.online_renderer)

    def adapter(self, name: str) -> Any:
        """What `VllmEngine.view` takes."""
        return self._app.state.openai_serving_models.lora_requests[name]

    async def serve(self, wrap: Callable[[ASGIApp], ASGIApp]) -> None:
        """Serve until a signal or the engine's death.

        `wrap` goes inside vLLM's middleware and the operator's, so that those cover it.
        """
        app, args = self._app, self._args
        app.user_middleware.append(Middleware(wrap))
        app.middleware_stack = None  # Starlette builds it again
        REGISTRY.unregister(PROCESS_COLLECTOR)  # our own metrics have these series
        options = {name: getattr(args, name) for name in _FOR_UVICORN.split()}
        if log_config := get_uvicorn_log_config(args):
            options["log_config"] = log_config
        logger.info("Serving %s on %s", args.model, self.url)
        closing = await serve_http(
            app,
            self.listener,
            log_level=args.uvicorn_log_level,
            access_log=not args.disable_uvicorn_access_log,
            timeout_keep_alive=envs.VLLM_HTTP_TIMEOUT_KEEP_ALIVE,
            **options,
        )
        await closing


def vllm_metrics() -> bytes:
    return generate_latest(get_prometheus_registry())


def reply_id_of(scope: Scope) -> str:
    """The id of a request's response, once its route has begun to generate."""
    return str(scope["state"]["request_metadata"].request_id)
