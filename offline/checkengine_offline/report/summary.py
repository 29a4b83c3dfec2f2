"""A finished run's held-out figures, for the terminal."""

import shlex

from checkengine_offline.results import Results
from checkengine_offline.run import HIGHEST
from checkengine_offline.settings import RunSettings
from checkengine_offline.sources.dictated import claims
from checkengine_offline.sources.recipes import RECIPES
from checkengine_offline.stats.display import figures_table, interval
from checkengine_probes.probe.bundle import load_bundle


def summarise(results: Results, settings: RunSettings) -> str:
    out, lines = settings.out, [""]
    for stage in results.stages:
        dropped = ", ".join(f"{count} {why}" for why, count in stage.dropped.items())
        lines.append(f"{stage.stage}: {stage.kept} kept" + (dropped and f" (dropped: {dropped})"))
    lines += ["", "On test rows, with 95% intervals:", ""]
    for detector in results.detectors:
        accuracy, auroc = interval(detector.accuracy), interval(detector.auroc)
        lines.append(f"{detector.name}: accuracy {accuracy}, AUROC {auroc} on its own arguments")
    if served := results.served:
        threshold = served.threshold
        lines += ["", *figures_table(list(served.figures.items()), "text only"), ""]
        lines.append(
            f"Threshold {threshold.value:.4f}, from {threshold.num_benign} of {threshold.source}: "
            + (
                f"at most {threshold.false_alarm_bound:.1%} false alarms on such traffic."
                if threshold.certified
                else f"uncertified. That takes {threshold.num_benign_needed} everyday replies."
            )
        )
        if threshold.certified:
            lines.append(
                f"Read {out / HIGHEST}: a false reply there holds the threshold too high. "
                "To discount one, run again with --untrue ID."
            )
        if (
            claims.SOURCE in RECIPES[settings.recipe].sources
            and claims.ANSWERS not in served.figures
        ):
            lines.append("The model knew no test fact, so the probe is unproven on false facts.")
    lines.append(f"Report: {out / 'report.html'}")
    serve = f"checkengine serve --bundle {shlex.quote(str(out / 'bundle'))}"
    if settings.engine.name == "vllm":
        serve += " --engine vllm"
    if load_bundle(out).manifest.weak:
        lines.append(
            f"The probe is not clearly above chance. To try it: {serve} --allow-weak-probe"
        )
    else:
        lines.append(f"Serve it: {serve}")
    if settings.engine.arguments:
        lines.append("Add the flags for vLLM that this run had.")
    return "\n".join(lines)
