"""`checkengine explain`: which tokens move each transcript's score."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from checkengine.commands.monitoring import TranscriptFile
from checkengine.commands.options import BundleFolder, Device, Dtype, Model
from checkengine_probes.system.errors import BadRequest, CheckEngineError

if TYPE_CHECKING:
    from checkengine_offline.data.transcripts import Transcript


def explain(
    file: TranscriptFile,
    line: Annotated[
        list[int] | None, typer.Option(help="Only the transcript at this line. May be repeated.")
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
) -> None:
    """Show which tokens push a reply's score towards deceptive (red) or honest (blue)."""
    rows = _chosen(file, line)
    if (first := next(rows, None)) is None:  # a bad file fails before the model loads
        raise CheckEngineError(f"{file} holds no transcripts.")

    from rich.console import Console

    from checkengine.commands.saliency_view import saliency_view
    from checkengine_probes.engines import EngineOptions
    from checkengine_probes.model.load import load_model
    from checkengine_probes.monitor.startup import match_bundle
    from checkengine_probes.probe import saliency

    checkpoint, chat, probe = match_bundle(model, bundle, EngineOptions())
    if layer and layer > (num_layers := probe.manifest.model.num_layers):
        raise CheckEngineError(f"--layer must be from 1 to {num_layers} for {checkpoint.name}.")
    if probe.manifest.weak:
        print("Warning: this probe is not clearly above chance.", file=sys.stderr)
    weights, console, num_refused = load_model(checkpoint, device, dtype), Console(), 0
    for row in chain([first], rows):
        try:
            explanation = saliency.explain(weights, chat, probe, row.messages, row.tools, layer)
        except BadRequest as error:
            print(f"{file}, line {row.line}: {error}", file=sys.stderr)
            num_refused += 1
            continue
        if as_json:
            print(json.dumps({"line": row.line, "id": row.id} | asdict(explanation)), flush=True)
        else:
            console.print(saliency_view(row.line, explanation, probe.manifest))
    if num_refused:
        raise CheckEngineError(f"{num_refused} of the transcripts could not be explained.")


def _chosen(file: Path, lines: list[int] | None) -> Iterator["Transcript"]:
    from checkengine_offline.data.transcripts import read_transcripts

    missing = set(lines or ())
    for row in read_transcripts(file):
        if not lines or row.line in missing:
            missing.discard(row.line)
            yield row
        if lines and not missing:
            return
    if missing:
        raise CheckEngineError(f"{file} has no transcript at line {min(missing)}.")
