"""`checkengine calibrate`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from checkengine.commands.monitoring import TranscriptFile, with_monitor
from checkengine.commands.options import BundleFolder, Device, Dtype, Engine, Model, engine_options
from checkengine_probes.system.errors import CheckEngineError

if TYPE_CHECKING:
    from checkengine_probes.monitor.monitor import Monitor


def calibrate(
    context: typer.Context,
    file: TranscriptFile,
    out: Annotated[Path, typer.Option(help="A new folder for the new bundle.")],
    lies: Annotated[
        Path | None, typer.Option(help="Deceptive transcripts, to measure recall on.")
    ] = None,
    target: Annotated[float, typer.Option(help="The false-alarm rate to certify.")] = 0.01,
    confidence: Annotated[float, typer.Option(help="The confidence of the bound.")] = 0.95,
    model: Model = None,
    bundle: BundleFolder = None,
    engine: Engine = "transformers",
    dtype: Dtype = "auto",
    device: Device = "auto",
) -> None:
    """Copy a bundle, with its threshold set on a random sample of your benign traffic."""
    from checkengine_offline.audit.recalibrate import describe_change, read_traffic, with_threshold
    from checkengine_offline.audit.score import collect_scores
    from checkengine_offline.stats.threshold import replies_needed, set_threshold

    options = engine_options(context.args, engine, dtype, device)
    replies_needed(target, confidence)  # refuses impossible values before the model loads
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CheckEngineError(f"{out} exists already. Name a new folder, so that nothing is lost.")
    traffic = read_traffic(file, lies)

    async def write_bundle(monitor: "Monitor") -> None:
        rows, tally = await collect_scores(monitor, traffic.transcripts, traffic.count)
        for note in (*traffic.notes, *tally.describe_unscored()):
            typer.echo(note)
        benign = [row.probability for row in rows if not row.deceptive]
        old, threshold = monitor.bundle, set_threshold(benign, file.name, target, confidence)
        replace(old, manifest=with_threshold(old.manifest, threshold, old.id)).save(out)
        typer.echo("\n".join(describe_change(rows, old.manifest.threshold, threshold)))

    # The copy keeps its validation figures, so the service still refuses it if it is weak.
    with_monitor(write_bundle, model, bundle, options, allow_weak_probe=True)
    serve = ["checkengine", "serve", *(["--model", model] if model else []), "--bundle", str(out)]
    typer.echo(f"Serve it with: {shlex.join(serve)}")
