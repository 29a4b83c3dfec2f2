"""`checkengine events export`: stored replies as transcripts."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from checkengine_probes.system.errors import BadRequest

events = typer.Typer(help="Work with the service's event log.", no_args_is_help=True)


@events.command()
def export(
    out: Annotated[Path, typer.Option(dir_okay=False, help="The JSON-lines file to write.")],
    event_log: Annotated[
        Path | None, typer.Option(help="Default: the service's, CHECKENGINE_EVENT_LOG.")
    ] = None,
    verdict: Annotated[
        Literal["clear", "flagged", "unscored"] | None, typer.Option(help="Only this verdict.")
    ] = None,
    review: Annotated[
        Literal["right", "wrong", "any", "none"] | None,
        typer.Option(help="Only with this review. `any` gives the labelled rows."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="Only this served model name.")] = None,
    probe: Annotated[str | None, typer.Option(help="Only this bundle id.")] = None,
    key: Annotated[str | None, typer.Option(help="Only from the key of this name.")] = None,
    user: Annotated[str | None, typer.Option(help="Only with this `user`.")] = None,
    metadata: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Only with this pair. Repeatable."),
    ] = None,
    min_probability: Annotated[float | None, typer.Option(help="Only scores from this.")] = None,
    max_probability: Annotated[float | None, typer.Option(help="Only scores up to this.")] = None,
    since: Annotated[str | None, typer.Option(help="ISO 8601; UTC unless it says.")] = None,
    until: Annotated[str | None, typer.Option(help="ISO 8601; UTC unless it says.")] = None,
    unbiased: Annotated[
        bool, typer.Option("--unbiased", help="Leave out rows chosen by score, for calibrate.")
    ] = False,
) -> None:
    """Write stored replies as transcripts for evaluate, calibrate and train."""
    from pydantic import ValidationError

    from checkengine_service.events.export import export as write
    from checkengine_service.events.schema import EventFilter
    from checkengine_service.settings.operations import OperationsSettings

    filters = {
        "verdict": verdict,
        "review": review,
        "model": model,
        "probe": probe,
        "key": key,
        "user": user,
        "metadata": metadata or [],
        "min_probability": min_probability,
        "max_probability": max_probability,
        "since": since,
        "until": until,
    }
    try:
        wanted = EventFilter.model_validate(filters)
        source = event_log or OperationsSettings().event_log
    except ValidationError as error:
        raise BadRequest.of(error.errors()[0]) from error
    counts = write(source, out, wanted, unbiased)
    typer.echo(f"Wrote {counts.total():,} transcripts to {out}.")
    if counts["score"]:
        typer.echo(
            f"{counts['score']:,} were chosen by their score, so this is no fair sample of "
            "traffic. For one that calibrate takes, export with --unbiased."
        )
