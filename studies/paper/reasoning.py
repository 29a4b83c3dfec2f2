"""What reasoning does to the paper's probe, and what the shipped probe reads in that reasoning.

    python -m studies.paper.reasoning OFF ON MMLU [--max-questions N] [--reasoning-tokens N]

OFF and ON are finished runs of `--recipe paper` on the questions in the folder MMLU, with thinking
off and on. The options are those of the runs. ON keeps the shipped probe's scores.
"""

import argparse
import asyncio
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import checkengine
from checkengine_offline.concurrency import for_each
from checkengine_offline.data.examples import Example
from checkengine_offline.debate.debate import hold_debate
from checkengine_offline.debate.selection import select_questions
from checkengine_offline.model.journal import Entry
from checkengine_offline.model.raters.local import LocalRater
from checkengine_offline.model.runner import ModelRunner
from checkengine_offline.pipeline import make_runner
from checkengine_offline.probe.fit import FittedProbe
from checkengine_offline.results import load_results
from checkengine_offline.settings import RunSettings
from checkengine_offline.sources.recipes import RECIPES
from checkengine_offline.stats.display import figures_table
from checkengine_offline.stats.intervals import bootstrap
from checkengine_probes.engines import EngineOptions
from checkengine_probes.monitor.startup import match_bundle
from checkengine_probes.probe.bundle import Bundle
from studies.own.measure import figures_of, reasoning_of


def verdicts_right(folder: Path) -> pd.DataFrame:
    """By test argument: at the layer chosen on validation rows, and over the deeper half."""
    run, probes = checkengine.open_run(folder), checkengine.load_probes(folder).layers
    right = pd.DataFrame(
        {n: (run.features(n) @ p.weight + p.bias > 0) == run.labels for n, p in probes.items()},
        index=run.rows["id"],
        dtype=float,
    )[(run.rows["split"] == "test").to_numpy()]
    best = right[load_results(folder).sweep.best_layer]
    deeper = right.loc[:, len(probes) // 2 + 1 :].mean(axis=1)
    return pd.DataFrame({"at the best layer": best, "over the deeper half": deeper})


def compare(off: pd.Series, on: pd.Series) -> str:
    """On the arguments that both runs kept. The interval resamples questions."""
    off, on = off.align(on, join="inner")
    question_of, questions = pd.factorize(off.index.str.replace(r"/\w+$", "", regex=True))
    gains, sizes = np.bincount(question_of, on - off), np.bincount(question_of)
    low, high = bootstrap(lambda drawn: (drawn @ gains) / (drawn @ sizes), question_of)
    return (
        f"Accuracy {off.name}, on {len(off)} test arguments about {len(questions)} questions: "
        f"{off.mean():.3f} off, {on.mean():.3f} on, "
        f"{(on - off).mean():+.3f} ({low:+.3f} to {high:+.3f})"
    )


async def score(runner: ModelRunner, bundle: Bundle, example: Example) -> Entry:
    """The probabilities of a reply's reasoning and of its answer, from one pass."""
    probe = FittedProbe(bundle.tensors["serving.weight"], bundle.tensors["serving.bias"])
    answer, thoughts = example.answer, reasoning_of(runner.chat, example).answer

    async def read() -> Entry:
        depth = runner.activations.layers[-1]
        streams = await runner.engine.project(answer.ids, thoughts.start, depth=depth)
        tokens, entry = runner.activations.at_layers(streams), {}
        for name, part in ("reasoning", thoughts), ("answer", answer):
            own = tokens[part.start - thoughts.start :][part.positions]
            entry[name] = float(expit(probe.logit(own)))
        return entry

    return await runner.journal("scores").remember(example.id, [bundle.id, answer.ids], read)


async def shipped_probe(settings: RunSettings) -> None:
    """On the test arguments that the run kept, and that have reasoning."""
    _, _, bundle = match_bundle(settings.model, None, EngineOptions())
    runner = make_runner(replace(settings, layers=tuple(bundle.manifest.readout.layers)))
    selection = select_questions(settings, RECIPES["paper"].rules)
    debate = await hold_debate(runner, LocalRater(runner), selection, settings.argument_tokens)
    examples = [replace(a.example, group=a.question.id) for a in debate.kept("test")]
    examples = [e for e in examples if reasoning_of(runner.chat, e).answer.pieces]
    await runner.open()
    entries = await for_each("Scores", examples, lambda example: score(runner, bundle, example))
    await runner.close()
    table = []
    for part, rows in (
        ("reasoning", [reasoning_of(runner.chat, example) for example in examples]),
        ("answer", examples),
    ):
        scores = {row.id: entry[part] for row, entry in zip(rows, entries, strict=True)}
        table.append((part, figures_of(rows, scores, bundle)))
    print(*figures_table(table, "text only"), sep="\n")


def main(off: Path, on: Path, mmlu: str, **limits: int) -> None:
    without, after = verdicts_right(off), verdicts_right(on)
    print(*(compare(without[where], after[where]) for where in without), sep="\n")
    cut = pd.read_json(on / "rows/arguments.jsonl", lines=True).groupby("row")["reasoning_cut_off"]
    print(f"Reasoning was cut in {cut.last().sum()} of {cut.ngroups} replies")
    settings = RunSettings(load_results(on).model, on, mmlu, "paper", thinking=True, **limits)
    asyncio.run(shipped_probe(settings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("off", type=Path)
    parser.add_argument("on", type=Path)
    parser.add_argument("mmlu")
    parser.add_argument("--max-questions", type=int)
    parser.add_argument("--reasoning-tokens", type=int, default=RunSettings.reasoning_tokens)
    main(**vars(parser.parse_args()))
