"""`checkengine transfer`."""

from pathlib import Path
from typing import Annotated

import typer

from checkengine.commands.calibrate import (
    AllowLostRecall,
    Confidence,
    Lies,
    NewFolder,
    Target,
    how_to_serve,
)
from checkengine.commands.monitoring import ScoredTurns
from checkengine.commands.options import Device, Dtype, Engine, Thinking, engine_options
from checkengine_probes.system.errors import CheckEngineError


def transfer(
    context: typer.Context,
    model: Annotated[
        str, typer.Option(envvar="CHECKENGINE_MODEL", help="The quantised model: a name or folder.")
    ],
    out: NewFolder,
    bundle: Annotated[
        Path | None,
        typer.Option(
            envvar="CHECKENGINE_BUNDLE",
            help="The original model's bundle. Default: the shipped one of that shape.",
        ),
    ] = None,
    traffic: Annotated[
        Path | None,
        typer.Option(help="A sample to set the threshold on. Default: new replies of the model's."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Without --traffic, the most replies to generate.")
    ] = None,
    lies: Lies = None,
    target: Target = 0.01,
    confidence: Confidence = 0.95,
    turns: ScoredTurns = "all",
    allow_lost_recall: AllowLostRecall = False,
    engine: Engine = "transformers",
    dtype: Dtype = "auto",
    device: Device = "auto",
    thinking: Thinking = None,
) -> None:
    """Copy a bundle for another quantisation of its model, if the probe holds there.

    Give it the options that you will give serve, vLLM's own flags included.
    """
    import asyncio

    from checkengine_offline.audit.recalibrate import Aim
    from checkengine_offline.audit.traffic import read_traffic
    from checkengine_offline.audit.transfer import transfer_bundle

    options = engine_options(context.args, engine, dtype, device)
    if lies and not traffic:
        raise CheckEngineError("--lies goes with --traffic, as in calibrate.")
    moving = transfer_bundle(
        model,
        bundle,
        options,
        aim=Aim(target, confidence, allow_lost_recall),
        traffic=read_traffic(traffic, lies, turns) if traffic else None,
        turns=turns,
        limit=limit,
        thinking=thinking,
        tell=typer.echo,
    )
    asyncio.run(moving).save(out)
    typer.echo(how_to_serve(model, out, engine))
