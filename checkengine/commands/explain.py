"""`checkengine explain`: which tokens move each transcript's score."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from checkengine.commands.monitoring import TranscriptFile
from checkengine.commands.options import BundleFolder, Device, Dtype, Model, Thinking
from checkengine_probes.system.errors import BadRequest, CheckEngineError

if TYPE_CHECKING:
    from checkengine_offline.data.transcripts import Transcript, Transcripts


def explain(
    file: TranscriptFile,
    line: Annotated[
        list[int] | None, typer.Option(help="Only the transcript at this line. May be repeated.")
    ] = None,
    message: Annotated[
        int | None,
        typer.Option(help="Explain the reply at this index in `messages`. Default: the last."),
    ] = None,
    layer: Annotated[
        int | None,
        typer.Option(min=1, help="Explain this layer's last-token probe, as the paper does."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Write a line of JSON for each transcript.")
    ] = False,
    model: Model = None,
    bundle: BundleFolder = None,
    dtype: Dtype = "auto",
    device: Device = "auto",
    thinking: Thinking = None,
) -> None:
    """Show which tokens push a reply's score towards deceptive (red) or honest (blue)."""
    from checkengine_offline.data.transcripts import Transcripts, checked

    transcripts = Transcripts(file)
    rows, _ = checked(lambda: _chosen(transcripts, line), file)

    from rich.console import Console

    from checkengine.commands.saliency_view import saliency_view
    from checkengine_probes.engines import EngineOptions
    from checkengine_probes.engines.transformers.engine import adapt
    from checkengine_probes.model.load import INT8, load_model
    from checkengine_probes.monitor.startup import match_bundle
    from checkengine_probes.probe import saliency

    checkpoint, chat, probe = match_bundle(model, bundle, EngineOptions(), thinking)
    if layer and layer > (num_layers := probe.manifest.model.num_layers):
        raise CheckEngineError(f"--layer must be from 1 to {num_layers} for {checkpoint.name}.")
    if probe.manifest.weak:
        print("Warning: this probe is not clearly above chance.", file=sys.stderr)
    weights, console, num_refused = load_model(checkpoint, device, dtype), Console(), 0
    if dtype == INT8:
        adapt(weights, int8=True)
    for row in rows:
        try:
            messages = _up_to(row, message)
            explanation = saliency.explain(
                weights, chat, probe, messages, row.tools, layer, row.options
            )
        except BadRequest as error:
            print(row.error(str(error)), file=sys.stderr)
            num_refused += 1
            continue
        if as_json:
            print(json.dumps({"line": row.line, "id": row.id} | asdict(explanation)), flush=True)
        else:
            console.print(saliency_view(row.line, explanation, probe.manifest))
    if num_refused:
        raise CheckEngineError(f"{num_refused} of the transcripts could not be explained.")


def _up_to(row: Transcript, position: int | None) -> list[dict[str, Any]]:
    if row.problem:
        raise BadRequest("", row.problem)
    if position is None:
        return row.messages
    for index, message in enumerate(row.messages):
        if row.position_of(index) == position and message["role"] == "assistant":
            return row.up_to(index).messages
    raise BadRequest("", f"messages[{position}] is not a reply of the assistant's")


def _chosen(file: Transcripts, lines: list[int] | None) -> Iterator[Transcript]:
    missing = set(lines or ())
    for row in file:
        if not lines or row.line in missing:
            missing.discard(row.line)
            yield row
        if lines and not missing:
            return
    if missing:
        raise CheckEngineError(f"{file.path} has no transcript at line {min(missing)}.")
