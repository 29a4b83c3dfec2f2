"""`python -m benchmarks [NAME ...]`."""

import importlib
import pkgutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import rows
from benchmarks.harness import NotMeasured, Options, Row
from benchmarks.results import read_entries, record, table

NAMES = [found.name for found in pkgutil.iter_modules(rows.__path__)]
_RESULTS = Path(__file__).with_name("results.json")
_TRIALS = Path(__file__).parents[1] / "runs" / "benchmarks.json"


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Of: {', '.join(NAMES)}.")] = None,
    model: Annotated[str | None, typer.Option(help="In place of each benchmark's own.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only prove that it runs.")] = False,
    seed: Annotated[int, typer.Option(help="Draws the inputs.")] = 2027,
    out: Annotated[
        Path | None,
        typer.Option(help="Default: benchmarks/results.json; runs/benchmarks.json with --quick."),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Skip what has an entry.")] = False,
    show: Annotated[bool, typer.Option("--show", help="Only print the stored results.")] = False,
) -> None:
    """Run benchmarks, by default all, store each one's results, and print them as a table."""
    names, out = names or NAMES, out or (_TRIALS if quick else _RESULTS)
    if unknown := set(names) - set(NAMES):
        raise typer.BadParameter(f"{', '.join(sorted(unknown))}: choose from {', '.join(NAMES)}")
    due = [] if show else [name for name in names if not (resume and name in read_entries(out))]
    failed = []
    if len(due) == 1:
        _run(due[0], Options(model, quick, seed), out)
    else:  # a process each, so that none inherits another's memory or threads
        command = [sys.executable, "-m", "benchmarks", f"--seed={seed}", f"--out={out}"]
        if quick:
            command.append("--quick")
        if model:
            command.append(f"--model={model}")
        failed = [n for n in due if subprocess.run([*command, n], stdout=sys.stderr).returncode]
    entries = read_entries(out)
    print(table(entries[name] for name in names if name in entries and name not in failed))
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


def _run(name: str, options: Options, out: Path) -> None:
    print(f"Measuring {name}", file=sys.stderr)
    began = time.perf_counter()
    try:
        measured = importlib.import_module(f"{rows.__name__}.{name}").measure(options)
    except NotMeasured as reason:
        measured = [Row(name, not_measured=str(reason))]
    record(out, name, options, measured, time.perf_counter() - began)


if __name__ == "__main__":
    typer.run(main)
