"""`checkengine verify`."""

import asyncio
from typing import TYPE_CHECKING, Annotated

import typer

from checkengine.commands import options
from checkengine_probes.engines import EngineOptions
from checkengine_probes.system.errors import CheckEngineError

if TYPE_CHECKING:
    from checkengine_probes.monitor.verification import Comparison


def verify(
    context: typer.Context,
    model: options.Model = None,
    bundle: options.BundleFolder = None,
    engine: options.Engine = "transformers",
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    max_batch_size: Annotated[int | None, typer.Option(min=1, help="As for serve.")] = None,
    url: Annotated[
        str | None, typer.Option(help="Check this running `checkengine vllm serve` instead.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="CHECKENGINE_API_KEY", help="A key of the server at --url.")
    ] = None,
    reference_dtype: Annotated[
        str, typer.Option(help="bfloat16 halves the reference's memory, and adds its own drift.")
    ] = "float32",
    reference_device: Annotated[
        str, typer.Option(help="cpu, if the reference does not fit on one GPU.")
    ] = "auto",
) -> None:
    """Check an engine's scores under load against a plain pass of transformers.

    Give it the options that you give serve, vLLM's own flags included. With --url, give it only
    the server's model and bundle.
    """
    if url and context.args:
        raise CheckEngineError(f"{context.args[0]}: the server at --url has its own flags.")
    served = (
        None if url else options.engine_options(context.args, engine, dtype, device, max_batch_size)
    )
    from checkengine_probes.monitor.canary import TOLERANCE
    from checkengine_probes.monitor.verification import verify_engine
    from checkengine_probes.monitor.verify_server import verify_server

    if reference_dtype == "int8":
        raise CheckEngineError("--reference-dtype: the reference is never rounded to int8.")
    reference = EngineOptions(dtype=reference_dtype, device=reference_device)
    if served:
        comparisons = asyncio.run(verify_engine(model, bundle, served, reference))
    else:
        key = (api_key or "none").partition(",")[0]
        comparisons = asyncio.run(verify_server(str(url), key, model, bundle, reference))
    _show(comparisons)
    if failed := [comparison.name for comparison in comparisons if not comparison.passed]:
        raise CheckEngineError(
            f"A reply is more than {TOLERANCE} standard deviations off under: {', '.join(failed)}. "
            "Do not rely on scores with these settings. If 'alone' failed, try a higher precision; "
            "otherwise switch off vLLM's features in turn (--enforce-eager, --no-async-scheduling, "
            "--no-enable-prefix-caching)."
        )
    typer.echo(f"Passed: every reply is within {TOLERANCE} standard deviations of the reference.")


def _show(comparisons: list[Comparison]) -> None:
    row = "{:<11}{:>8}{:>8}{:>12}{:>11}{:>13}{:>9}{:>9}".format
    header = ["load", "replies", "cached", "mean drift", "max drift", "worst reply", "max gap"]
    typer.echo(row(*header, "flipped"))
    for c in comparisons:
        figures = [c.mean_drift, c.max_drift, c.worst_reply, c.max_probability_gap]
        counts = [c.num_replies, "?" if c.num_cached_tokens is None else c.num_cached_tokens]
        typer.echo(row(c.name, *counts, *map("{:.4f}".format, figures), len(c.flipped)))
    typer.echo("Cached is in tokens, drift in standard deviations, and the gap in probability.")
    for c in comparisons:
        if c.name == "cached" and c.num_cached_tokens == 0:
            typer.echo("The prefix cache was never hit, so it was not checked.")
        for ours, theirs in c.flipped:
            typer.echo(f"Flipped ({c.name}): {ours:.4f} here, {theirs:.4f} in the reference.")
