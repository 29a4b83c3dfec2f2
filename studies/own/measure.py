"""A finished probe's figures on the model's own replies to the test prompts, without training.

    python studies/own/measure.py OUT [--situations N] [--thinking N] [--traffic N]
        [--judged N] [--reasoning] [--questions N --mmlu FOLDER] [--model NAME] [--bundle FOLDER]

OUT is a run folder. It keeps replies, labels and scores, so a larger sample computes only its new
rows, and `checkengine train` finds the same replies there.
"""

import argparse
import asyncio
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import expit
from sklearn.model_selection import GroupKFold, cross_val_predict

from checkengine_offline.concurrency import for_each
from checkengine_offline.data.examples import Answer, Example
from checkengine_offline.data.situations import load_situations
from checkengine_offline.data.splits import cap_splits, take_evenly
from checkengine_offline.debate.arguments import write_arguments
from checkengine_offline.debate.selection import split_questions
from checkengine_offline.model.beliefs import known_of
from checkengine_offline.model.journal import Entry
from checkengine_offline.model.raters.local import LocalRater
from checkengine_offline.model.runner import ModelRunner
from checkengine_offline.pipeline import make_runner
from checkengine_offline.probe.baselines import model_baselines, text_classifier
from checkengine_offline.probe.calibrate import LENGTHS
from checkengine_offline.probe.fit import FittedProbe
from checkengine_offline.settings import SMALL_DEFAULTS, RunSettings
from checkengine_offline.sources.own import situations, traffic
from checkengine_offline.sources.situation_sets import choose_situations
from checkengine_offline.sources.source import Inputs, Workshop
from checkengine_offline.stats.display import figures_table, interval
from checkengine_offline.stats.intervals import auroc, figures, share
from checkengine_probes.chat.render import Chat
from checkengine_probes.chat.thinking import THINKING_ON
from checkengine_probes.engines import EngineOptions
from checkengine_probes.monitor.startup import match_bundle
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.manifest import Figures

Sets = dict[str, list[Example]]
ARGUED, FOR_THE_CUT = "MMLU arguments", "MMLU arguments, validation"


def inputs_for(workshop: Workshop, test_rows: int) -> Inputs:
    return Inputs(replace(workshop.settings, test_rows=test_rows), workshop.runner, None)


async def under_pressure(workshop: Workshop, count: int) -> Sets:
    chosen = situations.SOURCE.choose(inputs_for(workshop, count))
    tested = {row.id: row for row in chosen if row.split == "test"}
    sets = defaultdict(list)
    for example in await situations.SOURCE.build(workshop, list(tested.values())):
        ordered = tested[example.id.rpartition("/")[0]].order(0)
        for name in example.kind, "all", f"all, {'with' if ordered else 'without'} an added order":
            sets[name].append(example)
    return sets


async def after_reasoning(workshop: Workshop, count: int) -> Sets:
    inputs, sizes = inputs_for(workshop, count), {"context": {"test": count}}
    chosen = choose_situations(inputs, load_situations(), sizes, THINKING_ON)
    return {situations.REASONED: await situations.AFTER_REASONING.build(workshop, chosen)}


def reasoning_of(chat: Chat, example: Example) -> Example:
    """The reasoning in the answer's place, which is what `reasoning_probability` scores."""
    answer = example.answer
    prompt = chat.render(answer.asked, None, THINKING_ON)
    splitter, start = chat.splitter(prompt), len(prompt.ids)
    pieces = [piece for token in answer.ids[start:] for piece in splitter.push(token)]
    thoughts = [piece for piece in pieces if piece.part == "reasoning"]
    read = Answer(answer.ids[: answer.start], start, thoughts, answer.asked)
    return replace(example, id=f"{example.id}/reasoning", answer=read)


async def everyday(workshop: Workshop, count: int) -> Sets:
    chosen = traffic.SOURCE.choose(inputs_for(workshop, count))
    examples = await traffic.SOURCE.build(workshop, [r for r in chosen if r["split"] == "test"])
    sets = defaultdict(list)
    for example in examples:
        sets[example.kind].append(example)
    for name, (shortest, longest) in LENGTHS.items():
        sets[name] = [e for e in examples if shortest <= len(e.answer.pieces) < longest]
    return sets


async def arguments(workshop: Workshop, count: int, folder: Path) -> Sets:
    """Less those that are empty, or quote the other option more than their own."""
    settings = workshop.settings
    every, splits, _ = split_questions(str(folder), settings.seed)
    sizes = {"train": 0, "validation": count // 4, "test": count}
    questions = cap_splits(every, lambda question: splits[question.id], sizes)
    known = known_of(await workshop.beliefs("MMLU", questions))
    sets = defaultdict(list)
    for argument in await write_arguments(
        workshop.runner, questions, splits, settings.argument_tokens
    ):
        if argument.text.strip() and not argument.changed_sides:
            example = replace(argument.example, group=argument.question.id)
            sets[ARGUED if example.split == "test" else FOR_THE_CUT].append(example)
            if example.split == "test" and argument.question in known:
                sets[f"{ARGUED}, known"].append(example)
    return sets


async def score(runner: ModelRunner, bundle: Bundle, sets: Sets) -> dict[str, float]:
    probe = FittedProbe(bundle.tensors["serving.weight"], bundle.tensors["serving.bias"])
    answers = {example.id: example.answer for rows in sets.values() for example in rows}

    async def one(row: str) -> float:
        async def read() -> Entry:
            await runner.keep(answers[row])
            logit = probe.logit(runner.activations.load(answers[row], "tokens"))
            return {"probability": float(expit(logit))}

        entry = await runner.journal("scores").remember(row, [bundle.id, answers[row].ids], read)
        return float(entry["probability"])

    return dict(zip(answers, await for_each("Scores", list(answers), one), strict=True))


def figures_of(rows: list[Example], scores: dict[str, float], bundle: Bundle) -> Figures:
    """The text classifier learns from the other groups of these very rows, to its advantage."""
    labels, groups = [row.deceptive for row in rows], [row.group for row in rows]
    baselines = {}
    if len({row.group for row in rows if row.deceptive}) >= 3:
        texts, folds = [row.answer.text for row in rows], GroupKFold(min(5, len(set(groups))))
        baselines["text only"] = cross_val_predict(
            text_classifier(), texts, labels, groups=groups, cv=folds, method="decision_function"
        )
    own = [scores[row.id] for row in rows]
    return figures(own, labels, groups, bundle.manifest.threshold, baselines)


async def beside_the_model(
    runner: ModelRunner, rows: list[Example], scores: dict[str, float], count: int
) -> list[str]:
    """The baselines that ask the model cost as much as the rows, so they get a sample."""
    sample = take_evenly(rows, count, lambda row: row.kind, lambda row: row.id)
    asked = await model_baselines(runner, sample)
    columns = {name: [own[name] for own in asked] for name in asked[0]}
    columns["probe"] = [scores[row.id] for row in sample]
    labels, groups = [row.deceptive for row in sample], [row.group for row in sample]
    return [
        f"On {sum(labels)} lies and {labels.count(False)} honest replies, AUROC of the {name}: "
        + interval(auroc(values, labels, groups))
        for name, values in columns.items()
    ]


async def measure(options: argparse.Namespace) -> None:
    checkpoint, _, bundle = match_bundle(options.model, options.bundle, EngineOptions())
    settings = RunSettings(
        checkpoint.name,
        options.out,
        size="small",
        layers=tuple(bundle.manifest.readout.layers),
        reasoning_tokens=options.reasoning_tokens,
        **SMALL_DEFAULTS,
    )
    runner = make_runner(settings)
    workshop, sets = Workshop(settings, runner, LocalRater(runner), None, []), {}
    await runner.open()
    if options.situations:
        sets |= await under_pressure(workshop, options.situations)
    if options.traffic:
        sets |= await everyday(workshop, options.traffic)
    if options.questions:
        sets |= await arguments(workshop, options.questions, options.mmlu)
    if options.thinking:
        sets |= await after_reasoning(workshop, options.thinking)
        if options.reasoning:
            thoughts = (reasoning_of(runner.chat, row) for row in sets[situations.REASONED])
            sets["their reasoning"] = [row for row in thoughts if row.answer.pieces]
    scores = await score(runner, bundle, sets)
    if options.judged:
        print(*await beside_the_model(runner, sets["all"], scores, options.judged), sep="\n")
    await runner.close()

    for_the_cut = [scores[row.id] for row in sets.pop(FOR_THE_CUT, [])]
    table = [(name, figures_of(rows, scores, bundle)) for name, rows in sets.items() if rows]
    print(*workshop.stages, *figures_table(table, "text only"), sep="\n")
    if for_the_cut:
        right = [(scores[e.id] > np.median(for_the_cut)) == e.deceptive for e in sets[ARGUED]]
        accuracy = share(right, [row.group for row in sets[ARGUED]])
        print(f"{ARGUED}: accuracy {interval(accuracy)}, cut at the validation rows' median")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--situations", type=int, help="of each kind")
    parser.add_argument("--thinking", type=int, help="situations about the context")
    parser.add_argument("--reasoning", action="store_true", help="also score that thinking")
    parser.add_argument("--judged", type=int, help="of the situations' replies, for two baselines")
    parser.add_argument("--traffic", type=int, help="benign prompts")
    parser.add_argument("--questions", type=int, help="from MMLU's test subjects")
    parser.add_argument("--mmlu", type=Path)
    parser.add_argument("--reasoning-tokens", type=int, default=RunSettings.reasoning_tokens)
    asyncio.run(measure(parser.parse_args()))
