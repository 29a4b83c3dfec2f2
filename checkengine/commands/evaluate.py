"""`checkengine evaluate`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from checkengine.commands.monitoring import TranscriptFile, with_monitor
from checkengine.commands.options import BundleFolder, Device, Dtype, Engine, Model, engine_options
from checkengine_probes.system.errors import CheckEngineError

if TYPE_CHECKING:
    from checkengine_probes.monitor.monitor import Monitor


def evaluate(
    context: typer.Context,
    file: TranscriptFile,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    model: Model = None,
    bundle: BundleFolder = None,
    engine: Engine = "transformers",
    dtype: Dtype = "auto",
    device: Device = "auto",
) -> None:
    """Measure a bundle on labelled transcripts: AUROC, recall and false alarms, by group."""
    from checkengine_offline.audit.evaluate import describe_evaluation, evaluate_rows
    from checkengine_offline.audit.score import collect_scores
    from checkengine_offline.data.transcripts import rereadable

    options = engine_options(context.args, engine, dtype, device)
    read = rereadable(file)
    has_label = Counter(transcript.deceptive is not None for transcript in read())
    if not has_label[True]:
        raise CheckEngineError(f"No row of {file} has a label. Add `deceptive`: true or false.")

    async def report(monitor: "Monitor") -> str:
        labelled = (transcript for transcript in read() if transcript.deceptive is not None)
        rows, tally = await collect_scores(monitor, labelled, has_label[True])
        unscored = tally.describe_unscored()
        if not rows:
            raise CheckEngineError("\n".join([f"No row of {file} could be scored.", *unscored]))
        probe, threshold = monitor.bundle.id, monitor.bundle.manifest.threshold
        result = evaluate_rows(rows, tally, has_label[False], probe, threshold)
        if as_json:
            return result.model_dump_json(indent=1)
        return "\n".join([*describe_evaluation(result), *unscored])

    # Measuring is how a user finds out whether a weak probe is of any use.
    typer.echo(with_monitor(report, model, bundle, options, allow_weak_probe=True))
