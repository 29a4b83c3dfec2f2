"""`checkengine vllm serve`."""

import asyncio
import os
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from checkengine.commands import options
from checkengine.commands.service_options import CONTEXT, settings_from, with_service_options
from checkengine_probes.engines.vllm import import_vllm
from checkengine_probes.system.errors import CheckEngineError
from checkengine_service.settings.server import ServerSettings

if TYPE_CHECKING:
    from checkengine_probes.engines.vllm.server.arguments import ServeArguments

vllm = typer.Typer(help="Run vLLM's own server, with the light.", no_args_is_help=True)

# Our variables that stand for vLLM's own flags here, so that one environment suits both servers.
_DEFAULTS = {
    "CHECKENGINE_MODEL": "model_tag",
    "CHECKENGINE_HOST": "host",
    "CHECKENGINE_PORT": "port",
    "CHECKENGINE_DTYPE": "dtype",
    "CHECKENGINE_MAX_BATCH_SIZE": "max_num_seqs",
    "CHECKENGINE_DRAIN_SECONDS": "shutdown_timeout",
}


@vllm.command(context_settings=CONTEXT, options_metavar="MODEL [vLLM's flags] [OPTIONS]")
@with_service_options(
    without={"host", "port", "api_key", "served_model_name", "drain_seconds", "max_n"}
)
def serve(
    context: typer.Context,
    bundle: options.BundleFolder = None,
    adapter_bundle: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=DIR", help="The bundle for one of --lora-modules. Repeatable."),
    ] = None,
    allow_weak_probe: options.AllowWeakProbe = False,
) -> None:
    """Run `vllm serve`, with a deception probability for every reply.

    Any flag that is not listed here is vLLM's: see `vllm serve --help`. The limits on bodies,
    messages and the queue are for our own routes, such as /score.
    """
    adapter_folders = dict(map(_name_and_folder, adapter_bundle or ()))
    import_vllm()
    from uvicorn.loops.auto import auto_loop_factory

    from checkengine_probes.engines.vllm.server.arguments import read_arguments
    from checkengine_service.plugin.startup import serve_with_plugin
    from checkengine_service.service import Service
    from checkengine_service.settings.operations import OperationsSettings

    defaults = {flag: os.environ[name] for name, flag in _DEFAULTS.items() if os.getenv(name)}
    arguments = read_arguments(_vllm_argv(context.args), defaults)
    settings = _server_settings(context, arguments)
    service = Service(settings, settings_from(context, OperationsSettings), "vllm")
    with asyncio.Runner(loop_factory=auto_loop_factory()) as runner:  # uvloop, as vLLM has it
        runner.run(serve_with_plugin(service, arguments, bundle, adapter_folders, allow_weak_probe))


def _name_and_folder(entry: str) -> tuple[str, Path]:
    name, _, folder = entry.partition("=")
    if not (name and folder):
        raise CheckEngineError(f"--adapter-bundle takes NAME=DIR, not {entry!r}.")
    return name, Path(folder).expanduser()


def _vllm_argv(given: list[str]) -> list[str]:
    """The model stays first, and the command line's flags overrule the exported ones."""
    model = [first for first in given[:1] if not first.startswith("-")]
    flags = options.exported_vllm_flags()
    if name := os.getenv("CHECKENGINE_SERVED_MODEL_NAME"):
        flags = [f"--served-model-name={name}", *flags]
    return [*model, *flags, *given[len(model) :]]


def _server_settings(context: typer.Context, arguments: ServeArguments) -> ServerSettings:
    """vLLM's keys are clients' keys, beside any of ours."""
    if exported := os.getenv("CHECKENGINE_API_KEY"):
        context.params["api_key"] = exported.split()
    ours = settings_from(context, ServerSettings)
    vllms = {
        "host": arguments.host,
        "served_model_name": arguments.served_name,
        "api_key": (*ours.api_key, *arguments.api_keys),
    }
    settings = ours.model_copy(update=vllms)
    if settings.on_loopback or settings.all_keys or settings.allow_no_key:
        return settings
    if os.getenv("CHECKENGINE_HOST"):  # as in our images, where our own rule holds
        raise CheckEngineError(
            f"Anyone who can reach {settings.host} could use the model. Set CHECKENGINE_API_KEY, "
            "or pass --allow-no-key."
        )
    # vLLM serves anyone by default, and so do we. But the events stay shut, by a key no one has.
    typer.echo("The events are closed until CHECKENGINE_OPERATOR_KEY is set.", err=True)
    shut = {"operator_key": (secrets.token_hex(),), "allow_no_key": True}
    return settings.model_copy(update=shut)
