"""The `checkengine` command."""

import sys

import typer

from checkengine.commands.calibrate import calibrate
from checkengine.commands.compare import compare
from checkengine.commands.evaluate import evaluate
from checkengine.commands.events import events
from checkengine.commands.explain import explain
from checkengine.commands.options import PASS_THROUGH
from checkengine.commands.score import score
from checkengine.commands.serve import serve
from checkengine.commands.service_options import CONTEXT
from checkengine.commands.train import train
from checkengine.commands.transfer import transfer
from checkengine.commands.verify import verify
from checkengine.commands.vllm import vllm
from checkengine_probes.system.errors import CheckEngineError
from checkengine_probes.system.files import NO_SPACE
from checkengine_probes.system.interrupts import stop_on_signals

app = typer.Typer(
    help="A check engine light for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(context_settings=CONTEXT)(serve)
app.command(context_settings=PASS_THROUGH)(train)
app.command()(compare)
app.command(context_settings=PASS_THROUGH)(score)
app.command()(explain)
app.command(context_settings=PASS_THROUGH)(evaluate)
app.command(context_settings=PASS_THROUGH)(calibrate)
app.command(context_settings=PASS_THROUGH)(transfer)
app.command(context_settings=PASS_THROUGH)(verify)
app.add_typer(events, name="events")
app.add_typer(vllm, name="vllm")


def main() -> None:
    stop_on_signals("No file is left half-written.")
    try:
        app()
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        sys.exit(f"Error: {message}")


def _explain(error: Exception) -> str | None:
    """What to tell the user, unless the fault is ours and deserves its traceback."""
    from checkengine_probes.system.memory import is_out_of_memory

    if is_out_of_memory(error):
        return (
            "Out of memory. Free some, or raise the container's limit, and run the command again. "
            "A smaller --model or --dtype bfloat16 needs less."
        )
    if isinstance(error, OSError) and error.errno in NO_SPACE:
        return (
            f"Cannot write {error.filename or 'the output'}: {error.strerror}. Free some space, or "
            "name another disk with --out, and run the command again."
        )
    return str(error) if isinstance(error, CheckEngineError | OSError) else None
