"""`checkengine serve`."""

import asyncio
from typing import Annotated

import typer

from checkengine.commands import options
from checkengine.commands.service_options import settings_from, with_service_options
from checkengine_service.http.listener import listen
from checkengine_service.settings.server import ServerSettings


@with_service_options()
def serve(
    context: typer.Context,
    model: options.Model = None,
    bundle: options.BundleFolder = None,
    engine: options.Engine = "transformers",
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    thinking: options.Thinking = None,
    allow_weak_probe: options.AllowWeakProbe = False,
    max_batch_size: Annotated[
        int | None,
        typer.Option(
            help="Replies generated at once. Default: the engine's.",
            min=1,
            rich_help_panel="Limits",
        ),
    ] = None,
) -> None:
    """Serve a model, with a deception probability for every reply.

    With --engine vllm, vLLM's own flags follow these, or go in CHECKENGINE_VLLM_ARGS.
    """
    settings = settings_from(context, ServerSettings)
    with listen(settings) as listener:
        how = options.engine_options(context.args, engine, dtype, device, max_batch_size)

        from checkengine_probes.engines.base import prepare_for_grammars
        from checkengine_probes.monitor.monitor import Monitor
        from checkengine_probes.monitor.startup import open_monitor
        from checkengine_service.server import Server
        from checkengine_service.service import Service
        from checkengine_service.settings.operations import OperationsSettings

        async def load() -> Monitor:
            monitor = await open_monitor(
                model, bundle, how, allow_weak_probe=allow_weak_probe, thinking=thinking
            )
            await prepare_for_grammars(monitor.engine)
            return monitor

        service = Service(settings, settings_from(context, OperationsSettings), engine)
        server = Server(service)
        # uvicorn's choice of loop: uvloop, which comes with vLLM, or else asyncio's.
        with asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner:
            runner.run(server.serve_model(listener, load))
