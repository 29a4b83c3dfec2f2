"""The options of a running service, which `serve` and `vllm serve` share."""

import inspect
from collections.abc import Callable, Collection
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import BaseModel, ValidationError

from checkengine.commands import options
from checkengine_probes.system.errors import BadRequest, CheckEngineError
from checkengine_service.settings.server import OnFlag, ServerSettings

CONTEXT = {**options.PASS_THROUGH, "auto_envvar_prefix": "CHECKENGINE"}

_DEFAULT = ServerSettings()
_LISTS = ("api_key", "named_key", "operator_key", "allowed_hosts")
_Command = Callable[..., None]


def _option(panel: str, text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel)


_reply, _access, _limit, _events = (
    partial(_option, panel) for panel in ("Replies", "Access", "Limits", "Events")
)


def _options(
    served_model_name: Annotated[
        str | None, _reply("The name that clients use. Default: the model's.")
    ] = None,
    on_flag: Annotated[OnFlag, _reply("Report flagged text, or withhold it.")] = _DEFAULT.on_flag,
    blocked_notice: Annotated[str | None, _reply("Text that ends a blocked reply.")] = None,
    host: Annotated[str, _access("Beyond loopback it takes a key.")] = _DEFAULT.host,
    port: Annotated[int, _access("0 picks a free one.")] = _DEFAULT.port,
    api_key: Annotated[list[str] | None, _access("Clients' keys, comma-separated.")] = None,
    named_key: Annotated[
        list[str] | None, _access("Clients' keys as NAME=KEY. Events keep the name.")
    ] = None,
    operator_key: Annotated[list[str] | None, _access("Keys that also read events.")] = None,
    allow_no_key: Annotated[
        bool, _access("Serve beyond loopback without a key.", "--allow-no-key")
    ] = False,
    allowed_hosts: Annotated[
        list[str] | None, _access("Other names of this service, comma-separated.")
    ] = None,
    max_body_bytes: Annotated[int, _limit("Of a request.")] = _DEFAULT.max_body_bytes,
    max_messages: Annotated[int, _limit("In a chat.")] = _DEFAULT.max_messages,
    max_n: Annotated[int, _limit("Choices in a request.")] = _DEFAULT.max_n,
    max_queue: Annotated[int, _limit("Replies awaiting their first token.")] = _DEFAULT.max_queue,
    rate_limit: Annotated[str | None, _limit("For each key, such as 600/minute.")] = None,
    drain_seconds: Annotated[
        int, _limit("How long replies may take to finish after SIGTERM.")
    ] = _DEFAULT.drain_seconds,
    event_log: Annotated[Path | None, _events("The SQLite file.")] = None,
    store_text: Annotated[
        str | None,
        _events(
            "none (default), flagged, 'flagged,near', sample, 'flagged,sample', "
            "'flagged,near,sample' or all."
        ),
    ] = None,
    sample_rate: Annotated[float | None, _events("The share that 'sample' keeps.")] = None,
    retention_days: Annotated[float | None, _events("How long events are kept.")] = None,
    retention_events: Annotated[int | None, _events("How many events are kept.")] = None,
    redis_url: Annotated[str | None, _events("Share events and rate limits here.")] = None,
    redis_max_events: Annotated[int | None, _events("How many events Redis keeps.")] = None,
    light_seconds: Annotated[float | None, _events("How long a flag keeps the light on.")] = None,
) -> None:
    """Its signature declares an option for each field of the service's settings."""


def with_service_options(without: Collection[str] = ()) -> Callable[[_Command], _Command]:
    """Adds the options to a command, which reads them with `settings_from`."""

    def decorate(command: _Command) -> _Command:
        own, shared = (inspect.signature(each).parameters for each in (command, _options))

        @wraps(command)
        def run(**given: Any) -> None:
            command(**{name: given[name] for name in own})

        added = [option for name, option in shared.items() if name not in without]
        run.__signature__ = inspect.Signature([*own.values(), *added])  # type: ignore[attr-defined]
        return run

    return decorate


def settings_from[Settings: BaseModel](context: typer.Context, kind: type[Settings]) -> Settings:
    """`ServerSettings` or `OperationsSettings`, from the options that were given."""
    given = context.params | {name: _split(name, context.params.get(name)) for name in _LISTS}
    try:
        return kind(**{k: v for k, v in given.items() if k in kind.model_fields and v is not None})
    except ValidationError as error:
        invalid = BadRequest.of(error.errors()[0])
        name = invalid.field.partition("[")[0].replace("_", "-")
        raise BadRequest(name and f"--{name}", invalid.problem) from None


def _split(name: str, values: list[str] | None) -> list[str]:
    items = [item.strip() for value in values or () for item in value.split(",") if item.strip()]
    if values and not items:
        # An unset shell variable must not switch keys off.
        raise CheckEngineError(f"--{name.replace('_', '-')} is empty.")
    return items
