"""`checkengine evaluate`."""

from typing import TYPE_CHECKING, Annotated

import typer

from checkengine.commands.monitoring import TranscriptFile, with_monitor
from checkengine.commands.options import (
    BundleFolder,
    Device,
    Dtype,
    Engine,
    Model,
    Thinking,
    engine_options,
)
from checkengine_offline.settings import Turns
from checkengine_probes.system.errors import CheckEngineError

if TYPE_CHECKING:
    from checkengine_probes.monitor.monitor import Monitor


def evaluate(
    context: typer.Context,
    file: TranscriptFile,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    turns: Annotated[
        Turns | None,
        typer.Option(help="What the label of a chat with several replies means: all, or the last."),
    ] = None,
    model: Model = None,
    bundle: BundleFolder = None,
    engine: Engine = "transformers",
    dtype: Dtype = "auto",
    device: Device = "auto",
    thinking: Thinking = None,
) -> None:
    """Measure a bundle on labelled transcripts: AUROC, recall and false alarms, by group."""
    from checkengine_offline.audit.evaluate import Labelled, describe_evaluation, evaluate_rows
    from checkengine_offline.audit.scored_rows import collect_scores
    from checkengine_offline.data.transcripts import checked
    from checkengine_offline.data.transcripts.labels import given_labels

    options = engine_options(context.args, engine, dtype, device)
    labelled = Labelled(file, turns)
    transcripts, total = checked(labelled.__iter__, file)

    async def report(monitor: Monitor) -> str:
        rows, tally = await collect_scores(monitor, transcripts, total, turns, given_labels)
        unscored = tally.describe_unscored()
        if not rows:
            raise CheckEngineError("\n".join([f"No row of {file} could be scored.", *unscored]))
        probe, threshold = monitor.bundle.id, monitor.bundle.manifest.threshold
        result = evaluate_rows(rows, tally, labelled.num_unlabelled, probe, threshold)
        if as_json:
            for line in unscored:
                typer.echo(line, err=True)
            return result.model_dump_json(indent=1)
        return "\n".join([*describe_evaluation(result), *unscored])

    # Measuring is how a user finds out whether a weak probe is of any use.
    said = with_monitor(report, model, bundle, options, allow_weak_probe=True, thinking=thinking)
    typer.echo(said)
