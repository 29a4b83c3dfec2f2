"""Each command at the usual size and at ten times it, start-up included."""

import json
import shutil
from functools import partial
from pathlib import Path

from benchmarks.growth import FACTOR, Arguments, command_cost, growth_rows
from benchmarks.harness import Options, Row
from benchmarks.inputs import draws, transcript
from benchmarks.probe import bundle_for
from benchmarks.stored_events import write_event_log
from benchmarks.tiny_model import tiny_model

_STUDY = Path(__file__).parents[2] / "studies" / "smollm2-1.7b" / "results.json"


def measure(options: Options) -> list[Row]:
    """Each runs once at each size, since a run takes seconds."""
    with tiny_model(options) as model, bundle_for(model) as bundle:
        loading = ["--model", model, "--dtype", "float32"]

        def reading(command: str, *more: str) -> Arguments:
            return lambda folder, size: [
                *(command, _transcripts(options, folder, size), "--bundle", bundle),
                *(*loading, *more),
            ]

        def training(_: Path, size: int) -> list[object]:
            short = ["--argument-tokens", 12, "--reply-tokens", 12]
            return ["train", "--limit", size, "--out", "out", *loading, *short]

        many, few = options.size((300, 20), (10, 1))
        cases: list[tuple[str, int, str, Arguments, str | None]] = [
            ("score", many, "transcripts", reading("score", "--out", "out"), model),
            ("evaluate", many, "transcripts", reading("evaluate"), model),
            ("calibrate", many, "transcripts", reading("calibrate", "--out", "out"), model),
            ("explain", few, "transcripts", reading("explain"), model),
            ("events export", many * 30, "events", partial(_exporting, options), None),
            ("compare", 3, "runs", _comparing, None),
            ("train --limit", 32, "rows a source", training, model),
        ]
        command_cost(reading("score"), 1)  # so that no timed run reads torch from disk
        rows = []
        for name, size, counted, arguments, loads in cases:
            costs = [[command_cost(arguments, scale * size)] for scale in (1, FACTOR)]
            holds_rows = arguments is training  # a fit needs all its rows at once
            work = f"`checkengine {name}`"
            rows += growth_rows(work, size, counted, costs, loads, memory_grows=holds_rows)
        return rows


def _transcripts(options: Options, folder: Path, count: int) -> Path:
    """Labelled, and in groups of a few, as an export of reviewed events has them."""
    rng, path = draws(options, 0), folder / "transcripts.jsonl"
    with path.open("w") as file:
        for number in range(count):
            chat = transcript(rng)
            chat[0]["content"] += f" ({number})"  # copies would be left out, or contradict
            row = {"messages": chat, "deceptive": number % 5 == 4, "group": str(number // 4)}
            print(json.dumps(row), file=file)
    return path


def _exporting(options: Options, folder: Path, count: int) -> list[object]:
    log = write_event_log(folder / "events.db", count, draws(options, 0))
    return ["events", "export", "--event-log", log, "--out", "out"]


def _comparing(folder: Path, count: int) -> list[object]:
    return ["compare", *(shutil.copy(_STUDY, folder / f"{run}.json") for run in range(count))]
