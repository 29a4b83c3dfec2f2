"""`checkengine calibrate`, and what `transfer` shares with it."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from checkengine.commands.monitoring import ScoredTurns, TranscriptFile, with_monitor
from checkengine.commands.options import (
    BundleFolder,
    Device,
    Dtype,
    Engine,
    Model,
    Thinking,
    engine_options,
)
from checkengine_probes.system.errors import CheckEngineError

if TYPE_CHECKING:
    from checkengine_probes.monitor.monitor import Monitor


def _still_free(out: Path) -> Path:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CheckEngineError(f"{out} exists already. Name a new folder, so that nothing is lost.")
    return out


NewFolder = Annotated[
    Path, typer.Option(help="A new folder for the new bundle.", callback=_still_free)
]
Lies = Annotated[Path | None, typer.Option(help="Deceptive transcripts, to measure recall on.")]
Target = Annotated[float, typer.Option(help="The false-alarm rate to certify.")]
Confidence = Annotated[float, typer.Option(help="The confidence of the bound.")]
AllowLostRecall = Annotated[
    bool,
    typer.Option("--allow-lost-recall", help="Accept a threshold that misses most known lies."),
]


def calibrate(
    context: typer.Context,
    file: TranscriptFile,
    out: NewFolder,
    lies: Lies = None,
    target: Target = 0.01,
    confidence: Confidence = 0.95,
    turns: ScoredTurns = "all",
    allow_lost_recall: AllowLostRecall = False,
    model: Model = None,
    bundle: BundleFolder = None,
    engine: Engine = "transformers",
    dtype: Dtype = "auto",
    device: Device = "auto",
    thinking: Thinking = None,
) -> None:
    """Copy a bundle, with its threshold set on a random sample of your benign traffic."""
    from checkengine_offline.audit.recalibrate import Aim, recalibrate
    from checkengine_offline.audit.traffic import read_traffic

    options = engine_options(context.args, engine, dtype, device)
    aim = Aim(target, confidence, allow_lost_recall)
    traffic = read_traffic(file, lies, turns)

    async def write_bundle(monitor: Monitor) -> None:
        (await recalibrate(monitor, traffic, turns, aim, typer.echo)).save(out)

    # The copy keeps its validation figures, so the service still refuses it if it is weak.
    with_monitor(write_bundle, model, bundle, options, allow_weak_probe=True, thinking=thinking)
    typer.echo(how_to_serve(model, out, engine))


def how_to_serve(model: str | None, bundle: Path, engine: str) -> str:
    words = ["checkengine", "serve", "--bundle", str(bundle)]
    if model:
        words += ["--model", model]
    if engine == "vllm":
        return f"Serve it with the same flags for vLLM after: {shlex.join(words)} --engine vllm"
    return f"Serve it with: {shlex.join(words)}"
