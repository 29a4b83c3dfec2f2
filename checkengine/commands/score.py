"""`checkengine score`."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from checkengine.commands.monitoring import ScoredTurns, TranscriptFile, with_monitor
from checkengine.commands.options import (
    AllowWeakProbe,
    BundleFolder,
    Device,
    Dtype,
    Engine,
    Model,
    Thinking,
    engine_options,
)
from checkengine_probes.system.errors import CheckEngineError
from checkengine_probes.system.files import replacing


def score(
    context: typer.Context,
    file: TranscriptFile,
    out: Annotated[
        Path | None, typer.Option(help="Written whole or not at all. Default: standard output.")
    ] = None,
    turns: ScoredTurns = "all",
    token_scores: Annotated[
        bool, typer.Option("--token-scores", help="Add each token's probability.")
    ] = False,
    model: Model = None,
    bundle: BundleFolder = None,
    engine: Engine = "transformers",
    dtype: Dtype = "auto",
    device: Device = "auto",
    thinking: Thinking = None,
    allow_weak_probe: AllowWeakProbe = False,
) -> None:
    """Score the replies in each transcript, as JSON lines in the same order."""
    from checkengine_offline.audit.score import write_scores
    from checkengine_offline.data.transcripts import Transcripts, checked

    options = engine_options(context.args, engine, dtype, device)
    transcripts, total = checked(Transcripts(file).__iter__, file)
    if out and out.exists() and (not out.is_file() or out.samefile(file)):
        raise CheckEngineError(f"--out {out} is the input, or not a plain file. Name another.")
    with ExitStack() as stack:
        sink = sys.stdout
        if out:
            draft = stack.enter_context(replacing(out))
            sink = stack.enter_context(draft.open("w", encoding="utf-8"))
        tally = with_monitor(
            lambda m: write_scores(m, transcripts, total, sink, token_scores, turns),
            model,
            bundle,
            options,
            allow_weak_probe=allow_weak_probe,
            thinking=thinking,
        )
    typer.echo("\n".join([*tally.describe_flagged(), *tally.describe_unscored()]), err=True)
    if refused := tally.unscored["refused"]:
        raise CheckEngineError(
            f"{refused} of the rows could not be read or scored. Every row is in the output, "
            "those with a null probability and an `error`."
        )
