"""What the commands that read transcripts share."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from checkengine_offline.settings import Turns
from checkengine_probes.engines import EngineOptions
from checkengine_probes.system.errors import CheckEngineError

if TYPE_CHECKING:
    from checkengine_probes.monitor.monitor import Monitor


def _not_a_flag(file: Path) -> Path:
    """Unknown flags are left for vLLM, and one that comes first would pass for the file."""
    if str(file).startswith("-") and not file.exists():
        flag = str(file).partition("=")[0]
        raise CheckEngineError(f"No such option: {flag}. vLLM's own flags go after the file.")
    return file


TranscriptFile = Annotated[
    Path,
    typer.Argument(
        metavar="FILE",
        help='Transcripts, {"messages": [...]} a line. Also JSON, CSV or Parquet.',
        callback=_not_a_flag,
    ),
]
ScoredTurns = Annotated[
    Turns, typer.Option(help="Read every assistant turn of a chat, or only the last.")
]


def with_monitor[T](
    work: Callable[[Monitor], Awaitable[T]],
    model: str | None,
    bundle: Path | None,
    options: EngineOptions,
    *,
    allow_weak_probe: bool,
    thinking: bool | None,
) -> T:
    """Load the model, do the work and free the model."""
    import asyncio

    from checkengine_probes.monitor.startup import open_monitor

    async def run() -> T:
        monitor = await open_monitor(
            model, bundle, options, allow_weak_probe=allow_weak_probe, thinking=thinking
        )
        try:
            return await work(monitor)
        finally:
            await monitor.engine.close()

    return asyncio.run(run())
