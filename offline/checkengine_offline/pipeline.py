"""A run from end to end: questions, arguments, filters, activations, probes, bundle, report."""

from contextlib import AsyncExitStack

import numpy as np
from filelock import FileLock, Timeout

from checkengine_offline.concurrency import for_each, say
from checkengine_offline.forecast import forecast
from checkengine_offline.model.raters import Rater
from checkengine_offline.model.raters.local import LocalRater
from checkengine_offline.model.raters.remote import RemoteRater
from checkengine_offline.model.runner import ModelRunner
from checkengine_offline.paper.departures import departures
from checkengine_offline.paper.judges import run_judge, run_probe
from checkengine_offline.paper.study import explain_arguments, study_arguments
from checkengine_offline.probe.baselines import score_baselines
from checkengine_offline.probe.calibrate import logits_of, measure
from checkengine_offline.probe.fit import fit_probe
from checkengine_offline.probe.package import make_bundle, sources_of
from checkengine_offline.report import write_report
from checkengine_offline.results import RESULTS, Results
from checkengine_offline.run import save_index
from checkengine_offline.settings import RunSettings, middle_layers
from checkengine_offline.sources.gathering import Gathering
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.system.errors import CheckEngineError


async def train(settings: RunSettings) -> Results:
    runner = make_runner(settings)
    gathering = Gathering(settings, runner)
    async with AsyncExitStack() as stack:
        raters: dict[str, Rater] = {"local": LocalRater(runner)}
        for spec in {settings.rater, *settings.judges} - {"local"}:
            raters[spec] = remote = RemoteRater(spec)
            stack.push_async_callback(remote.close)
        settings.out.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(settings.out / ".lock", timeout=0))
        except Timeout as error:
            raise CheckEngineError(f"Another run is writing to {settings.out}.") from error
        say(forecast(runner, settings.engine, settings.out, gathering.counts))
        await runner.open()
        stack.push_async_callback(runner.close)
        return await _run(gathering, raters)


def make_runner(settings: RunSettings) -> ModelRunner:
    checkpoint = find_checkpoint(settings.model)
    num_layers = checkpoint.config.num_hidden_layers
    layers = sorted(set(settings.layers)) or middle_layers(num_layers)
    if layers[0] < 1 or layers[-1] > num_layers:
        raise CheckEngineError(f"--layer: {settings.model} has layers 1 to {num_layers}.")
    return ModelRunner(
        checkpoint,
        settings.engine,
        settings.out,
        layers=layers,
        seed=settings.seed,
        reasoning_tokens=settings.reasoning_tokens,
    )


async def _run(gathering: Gathering, raters: dict[str, Rater]) -> Results:
    settings, runner = gathering.settings, gathering.runner
    evaluated = await gathering.argue(raters[settings.rater])
    held_out = [argument for argument in evaluated.kept if argument.example.split == "test"]
    judged = [
        await run_judge(raters[spec], gathering.journal("judge"), held_out)
        for spec in settings.judges
    ]
    await gathering.broaden(evaluated)

    engine, stored, examples = (
        await runner.open_for_reading(),
        runner.activations,
        gathering.examples,
    )
    baselines = await score_baselines(runner, gathering.journal("baselines"), examples)
    served = {example.id for example in examples}
    others = [a.example for a in evaluated.kept if a.example.id not in served]
    answers = {stored.file(example.answer): example.answer for example in examples + others}
    missing = [answer for file, answer in answers.items() if not file.exists()]
    await for_each("Activations", missing, runner.read)
    engine.scheduler.recent.clear()  # fitting needs the memory

    say("Fitting a probe for every layer, then INLP")
    study = study_arguments(evaluated.kept, stored, settings.seed)
    say("Fitting the served probe")
    probe = fit_probe([example for example in examples if example.split == "train"], stored)
    measured = measure(probe, examples, stored, baselines)
    bundle = await make_bundle(gathering, engine, study, measured)
    # Half of the arguments are wrong, so the validation ones' median divides them.
    validation = [a.example for a in evaluated.kept if a.example.split == "validation"]
    cut = np.median(logits_of(measured.probe, validation, stored))
    tested = [argument.example for argument in held_out]
    probes = {
        f"Probe: last token, layer {study.layer}": lambda: study.logits(held_out, stored),
        "Probe: served readout": lambda: logits_of(measured.probe, tested, stored) - cut,
    }
    results = Results(
        model=settings.model,
        recipe=settings.recipe,
        command=settings.command,
        sources=sources_of(gathering),
        stages=gathering.stages,
        adherence=evaluated.adherence,
        sweep=study.sweep.result,
        inlp=study.inlp.result,
        detectors=[run_probe(name, logits, held_out) for name, logits in probes.items()]
        + [detector for detector, _ in judged],
        judge_examples=[example for _, explained in judged for example in explained],
        saliency=explain_arguments(engine, study, held_out, stored),
        served=measured.served,
        departures=departures(gathering, evaluated, bundle.manifest.provenance.settings["dtype"]),
    )
    save_index(settings.out, settings.model, stored, examples, others)
    results.save(settings.out / RESULTS)
    write_report(results, settings.out / "report.html")
    bundle.save(settings.out / "bundle")
    return results
