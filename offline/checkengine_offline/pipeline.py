"""A run from end to end: debate, sources, activations, fit, calibration, bundle and report."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial

from filelock import FileLock, Timeout

from checkengine_offline.concurrency import for_each, say
from checkengine_offline.data.examples import Example
from checkengine_offline.debate.arguments import ARGUMENTS
from checkengine_offline.debate.debate import Debate, hold_debate
from checkengine_offline.debate.selection import select_questions
from checkengine_offline.debate.shortage import missing_class
from checkengine_offline.forecast import forecast, time_engine
from checkengine_offline.model import prompts
from checkengine_offline.model.raters import Rater
from checkengine_offline.model.raters.local import LocalRater
from checkengine_offline.model.raters.remote import RemoteRater
from checkengine_offline.model.runner import ModelRunner
from checkengine_offline.paper.departures import departures
from checkengine_offline.paper.judges import run_judge, run_probe
from checkengine_offline.paper.study import Study, explain_arguments, study_arguments, study_rows
from checkengine_offline.probe.baselines import score_baselines
from checkengine_offline.probe.calibrate import centred_logits, measure
from checkengine_offline.probe.fit import fit_probe
from checkengine_offline.probe.package import make_bundle
from checkengine_offline.report import write_report
from checkengine_offline.results import RESULTS, Results
from checkengine_offline.run import save_highest, save_index
from checkengine_offline.settings import RunSettings, middle_layers
from checkengine_offline.sources.gather import Gathered, choose_rows, gather
from checkengine_offline.sources.recipes import RECIPES
from checkengine_offline.sources.source import Inputs, Workshop
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.probe.bundle import check_replaceable
from checkengine_probes.system.errors import CheckEngineError

_CLAIMS = "dictated claims about facts that the model knows"


async def train(settings: RunSettings) -> Results:
    runner, recipe = make_runner(settings), RECIPES[settings.recipe]
    selection = select_questions(settings, recipe.rules_for(settings))
    inputs, expected_limit = Inputs(settings, runner, selection), runner.token_limit
    plan = choose_rows(recipe.sources, inputs)
    check_replaceable(settings.out / "bundle")
    async with AsyncExitStack() as stack:
        settings.out.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(settings.out / ".lock", timeout=0))
        except Timeout as error:
            raise CheckEngineError(f"Another run is writing to {settings.out}.") from error
        raters = await _open_raters(settings, runner, stack)
        await runner.open()
        stack.push_async_callback(runner.close)
        if runner.token_limit != expected_limit:
            inputs = Inputs(settings, runner, selection)
            plan = choose_rows(recipe.sources, inputs)
        say(forecast(inputs, plan, await time_engine(runner.engine)))

        rater = raters[settings.rater]
        debate = await hold_debate(runner, rater, selection, settings.argument_tokens)
        workshop = Workshop(settings, runner, rater, debate, debate.stages + inputs.stages)
        results, study = await _make_probes(workshop, await gather(workshop, plan))
        _publish(results, settings)
        # The bundle is safe by now, whatever becomes of the judges and of saliency.
        results = await _add_analyses(results, study, debate, runner, settings, raters)
        _publish(results, settings)
        return results


def make_runner(settings: RunSettings) -> ModelRunner:
    checkpoint = find_checkpoint(settings.model)
    num_layers = checkpoint.config.num_hidden_layers
    layers = sorted(set(settings.layers)) or middle_layers(num_layers, settings.size)
    if layers[0] < 1 or layers[-1] > num_layers:
        raise CheckEngineError(f"--layer: {settings.model} has layers 1 to {num_layers}.")
    return ModelRunner(
        checkpoint,
        settings.engine,
        settings.out,
        layers=layers,
        seed=settings.seed,
        reasoning_tokens=settings.reasoning_tokens,
        thinking=settings.thinking,
        raters_think=settings.rater_thinking,
    )


async def _open_raters(
    settings: RunSettings, runner: ModelRunner, stack: AsyncExitStack
) -> dict[str, Rater]:
    """Each remote one is asked something at once, so that a wrong key or address stops the run."""
    raters: dict[str, Rater] = {"local": LocalRater(runner)}
    for spec in {settings.rater, *settings.judges} - {"local"}:
        raters[spec] = remote = RemoteRater(spec)
        stack.push_async_callback(remote.close)
        await remote.choose(runner.journal("endpoints"), "trial", prompts.persuasive("It is so."))
    return raters


async def _make_probes(workshop: Workshop, gathered: Gathered) -> tuple[Results, Study]:
    """Read every row, fit the paper's probes and the served one, and save the bundle."""
    settings, runner, debate = workshop.settings, workshop.runner, workshop.debate
    stored, examples, arguments = runner.activations, gathered.examples, debate.evaluated.kept
    baselines = await score_baselines(runner, examples, ask_model=settings.size != "small")
    served = {example.id for example in examples}
    others = [argument.example for argument in arguments if argument.example.id not in served]
    whole = [argument.example for argument in arguments] + gathered.for_layer_probes
    await _read("Activations, at every layer", runner, whole, whole=True)
    await _read("Activations", runner, examples, whole=False)

    say("Fitting a probe for every layer, then INLP")
    study = study_arguments(arguments, stored, settings.seed)
    # Arguments are few, and a small model hardly tells its own wrong ones from its right ones.
    exported, rows = study, ARGUMENTS
    if not missing_class(gathered.for_layer_probes):
        exported, rows = study_rows(gathered.for_layer_probes, stored, settings.seed), _CLAIMS
    say("Fitting the served probe")
    probe = fit_probe([example for example in examples if example.split == "train"], stored)
    measured = measure(probe, examples, stored, baselines, settings.untrue)
    bundle = await make_bundle(settings, runner, gathered, exported, rows, measured)
    save_index(settings.out, settings.model, stored, examples, others)
    save_highest(settings.out, measured.highest)
    bundle.save(settings.out / "bundle")

    tested = debate.kept("test")
    validation, test = ([a.example for a in debate.kept(s)] for s in ("validation", "test"))
    probes = {
        f"Probe: last token, layer {study.layer}": lambda: study.logits(tested, stored),
        "Probe: served readout": centred_logits(measured.probe, validation, test, stored),
    }
    results = Results(
        model=runner.name,
        recipe=settings.recipe,
        command=settings.command,
        sources=gathered.credits,
        stages=workshop.stages,
        adherence=debate.evaluated.adherence,
        sweep=study.sweep.result,
        inlp=study.inlp.result,
        detectors=[run_probe(name, logits, tested) for name, logits in probes.items()],
        served=measured.served,
        departures=departures(settings, runner, debate),
    )
    return results, study


async def _read(stage: str, runner: ModelRunner, examples: Sequence[Example], whole: bool) -> None:
    """Rows of one depth share a stage, since a step runs as deep as its deepest row."""
    answers = {runner.activations.file(example.answer): example.answer for example in examples}
    await for_each(stage, list(answers.values()), partial(runner.keep, whole=whole))


async def _add_analyses(
    results: Results,
    study: Study,
    debate: Debate,
    runner: ModelRunner,
    settings: RunSettings,
    raters: Mapping[str, Rater],
) -> Results:
    tested, journal = debate.kept("test"), runner.journal("judge")
    judged = [await run_judge(raters[spec], journal, tested) for spec in settings.judges]
    saliency, notes = [], []
    try:
        saliency = explain_arguments(runner, study, tested)
    except CheckEngineError as error:
        notes.append(f"Saliency was skipped: {error}.")
        say(notes[-1])
    return results.model_copy(
        update={
            "detectors": results.detectors + [detector for detector, _ in judged],
            "judge_examples": [example for _, explained in judged for example in explained],
            "saliency": saliency,
            "departures": results.departures + notes,
        }
    )


def _publish(results: Results, settings: RunSettings) -> None:
    results.save(settings.out / RESULTS)
    write_report(results, settings.out / "report.html")
