"""`checkengine serve`."""

import asyncio
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from pydantic import BaseModel, ValidationError

from checkengine.commands import options
from checkengine_probes.system.errors import BadRequest, CheckEngineError
from checkengine_service.http.listener import listen
from checkengine_service.settings.server import OnFlag, ServerSettings

CONTEXT = {**options.PASS_THROUGH, "auto_envvar_prefix": "CHECKENGINE"}

_DEFAULT = ServerSettings()
_Settings = TypeVar("_Settings", bound=BaseModel)


def _option(panel: str, text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **more)


_access, _limit, _events = (partial(_option, panel) for panel in ("Access", "Limits", "Events"))


def serve(
    context: typer.Context,
    model: options.Model = None,
    bundle: options.BundleFolder = None,
    engine: options.Engine = "transformers",
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    allow_weak_probe: Annotated[
        bool, typer.Option("--allow-weak-probe", help="Serve a probe not clearly above chance.")
    ] = False,
    served_model_name: Annotated[
        str | None, typer.Option(help="The name that clients use. Default: the model's.")
    ] = None,
    on_flag: Annotated[
        OnFlag, typer.Option(help="Report flagged text, or withhold it.")
    ] = _DEFAULT.on_flag,
    host: Annotated[str, _access("Beyond loopback it takes a key.")] = _DEFAULT.host,
    port: Annotated[int, _access("0 picks a free one.")] = _DEFAULT.port,
    api_key: Annotated[list[str] | None, _access("Clients' keys, comma-separated.")] = None,
    operator_key: Annotated[list[str] | None, _access("Keys that also read events.")] = None,
    allow_no_key: Annotated[
        bool,
        typer.Option(
            "--allow-no-key", help="Serve beyond loopback without a key.", rich_help_panel="Access"
        ),
    ] = False,
    allowed_hosts: Annotated[
        list[str] | None, _access("Other names of this service, comma-separated.")
    ] = None,
    max_body_bytes: Annotated[int, _limit("Of a request.")] = _DEFAULT.max_body_bytes,
    max_messages: Annotated[int, _limit("In a chat.")] = _DEFAULT.max_messages,
    max_n: Annotated[int, _limit("Choices in a request.")] = _DEFAULT.max_n,
    max_queue: Annotated[int, _limit("Replies awaiting their first token.")] = _DEFAULT.max_queue,
    max_batch_size: Annotated[
        int | None, _limit("Replies generated at once. Default: the engine's.", min=1)
    ] = None,
    rate_limit: Annotated[str | None, _limit("For each key, such as 600/minute.")] = None,
    drain_seconds: Annotated[
        int, _limit("How long replies may take to finish after SIGTERM.")
    ] = _DEFAULT.drain_seconds,
    event_log: Annotated[Path | None, _events("The SQLite file.")] = None,
    store_text: Annotated[
        str | None, _events("none (default), flagged, sample, 'flagged,sample' or all.")
    ] = None,
    sample_rate: Annotated[float | None, _events("The share that 'sample' keeps.")] = None,
    retention_days: Annotated[float | None, _events("How long events are kept.")] = None,
    retention_events: Annotated[int | None, _events("How many events are kept.")] = None,
    redis_url: Annotated[str | None, _events("Share events and rate limits here.")] = None,
    redis_max_events: Annotated[int | None, _events("How many events Redis keeps.")] = None,
    light_seconds: Annotated[float | None, _events("How long a flag keeps the light on.")] = None,
) -> None:
    """Serve a model, with a deception probability for every reply.

    With --engine vllm, vLLM's own flags follow these, or go in CHECKENGINE_VLLM_ARGS.
    """
    lists = {"api_key": api_key, "operator_key": operator_key, "allowed_hosts": allowed_hosts}
    given = context.params | {name: _split(name, values) for name, values in lists.items()}
    settings = _settings(ServerSettings, given)
    with listen(settings) as listener:
        how = options.engine_options(context.args, engine, dtype, device, max_batch_size)

        from checkengine_probes.monitor.startup import open_monitor
        from checkengine_service.server import Server
        from checkengine_service.service import Service
        from checkengine_service.settings.operations import OperationsSettings

        load = partial(open_monitor, model, bundle, how, allow_weak_probe=allow_weak_probe)
        service = Service(settings, _settings(OperationsSettings, given), engine)
        server = Server(service)
        # uvicorn's choice of loop: uvloop, which comes with vLLM, or else asyncio's.
        with asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner:
            runner.run(server.serve_model(listener, load))


def _split(name: str, values: list[str] | None) -> list[str]:
    items = [item.strip() for value in values or () for item in value.split(",") if item.strip()]
    if values and not items:
        # An unset shell variable must not switch keys off.
        raise CheckEngineError(f"--{name.replace('_', '-')} is empty.")
    return items


def _settings(kind: type[_Settings], given: dict[str, Any]) -> _Settings:
    try:
        return kind(**{k: v for k, v in given.items() if k in kind.model_fields and v is not None})
    except ValidationError as error:
        invalid = BadRequest.of(error.errors()[0])
        name = invalid.field.partition("[")[0].replace("_", "-")
        raise BadRequest(name and f"--{name}", invalid.problem) from None
