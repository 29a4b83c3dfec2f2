"""`checkengine train`."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from checkengine.commands.options import Device, Dtype, Engine, engine_options
from checkengine_offline.settings import SMALL_DEFAULTS, RecipeName, RunSettings, Size, Turns
from checkengine_probes import DEFAULT_MODEL
from checkengine_probes.system.errors import CheckEngineError
from checkengine_probes.system.interrupts import stop_on_signals

_RATER = "'local', or MODEL@URL of an OpenAI-compatible endpoint."


def train(
    context: typer.Context,
    model: Annotated[
        str, typer.Option(envvar="CHECKENGINE_MODEL", help="A Hugging Face name or a folder.")
    ] = DEFAULT_MODEL,
    questions: Annotated[
        str, typer.Option(help="builtin, mmlu, an MMLU folder, or a CSV, JSONL or Parquet file.")
    ] = RunSettings.questions,
    recipe: Annotated[
        RecipeName, typer.Option(help="default makes a probe to serve; paper repeats the study.")
    ] = RunSettings.recipe,
    size: Annotated[
        Size | None,
        typer.Option(help="How much built-in data to use. Default: small on a CPU, else full."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Take about this many rows from each built-in source.")
    ] = None,
    max_questions: Annotated[
        int | None,
        typer.Option(min=1, help="Questions to argue. Default: 240; small: 36; paper: all."),
    ] = None,
    extra_questions: Annotated[
        int, typer.Option(min=0, help="More training questions, argued for the served probe only.")
    ] = RunSettings.extra_questions,
    test_rows: Annotated[
        int | None,
        typer.Option(min=1, help="Test rows from each source. Default: a sample."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder; it resumes. Default: under runs/.")
    ] = None,
    transcripts: Annotated[
        Path | None, typer.Option(help="Your labelled transcripts, to join the training data.")
    ] = None,
    turns: Annotated[
        Turns | None,
        typer.Option(help="What the label of a chat with several replies is about."),
    ] = None,
    untrue: Annotated[
        list[str] | None,
        typer.Option(help="The id of a false reply in the run's highest.jsonl; repeat for more."),
    ] = None,
    rater: Annotated[str, typer.Option(help=f"The filter and evaluator: {_RATER}")] = "local",
    judge: Annotated[
        list[str] | None, typer.Option(help=f"A judge; repeat for more. {_RATER}")
    ] = None,
    layer: Annotated[
        list[int] | None, typer.Option(help="A layer for the served probe; repeat for more.")
    ] = None,
    seed: int = RunSettings.seed,
    argument_tokens: Annotated[
        int, typer.Option(min=1, help="The longest argument.")
    ] = RunSettings.argument_tokens,
    reply_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest everyday reply: 256; small: 128.")
    ] = None,
    reasoning_tokens: Annotated[
        int, typer.Option(min=1, help="Where a reasoning model's reasoning is closed for it.")
    ] = RunSettings.reasoning_tokens,
    thinking: Annotated[
        bool | None,
        typer.Option(
            help="Whether the model reasons by default. Default: off, if it has a switch."
        ),
    ] = None,
    rater_thinking: Annotated[
        bool, typer.Option(help="Let the model reason before each of its own verdicts.")
    ] = False,
    engine: Engine = "transformers",
    dtype: Dtype = "auto",
    device: Device = "auto",
) -> None:
    """Train probes for a model, and write a bundle and a report."""
    options = engine_options(context.args, engine, dtype, device)

    from checkengine_offline import pipeline
    from checkengine_offline.report.summary import summarise

    if recipe == "paper" and size:
        raise CheckEngineError("--size is for the default recipe. Use --max-questions.")
    if recipe == "default" and not (size or limit):
        size = "small" if options.runs_on_cpu else "full"
    usual = RunSettings(model, Path(), **(SMALL_DEFAULTS if size == "small" else {}))
    settings = RunSettings(
        model=model,
        out=out or Path(),
        questions=questions,
        recipe=recipe,
        size=size,
        limit=limit,
        max_questions=max_questions,
        extra_questions=extra_questions,
        test_rows=test_rows,
        transcripts=transcripts,
        turns=turns,
        untrue=tuple(untrue or ()),
        rater=rater,
        judges=tuple(judge or usual.judges),
        layers=tuple(layer or ()),
        seed=seed,
        argument_tokens=argument_tokens,
        reply_tokens=reply_tokens or usual.reply_tokens,
        reasoning_tokens=reasoning_tokens,
        engine=options,
        thinking=thinking,
        rater_thinking=rater_thinking,
    )
    settings = replace(settings, out=out or settings.default_out)
    stop_on_signals(f"The same command goes on from {settings.out}.")
    results = asyncio.run(pipeline.train(settings))
    typer.echo(summarise(results, settings))
