"""The charts. Colours are Okabe and Ito's, and a marker or a dash always repeats a colour."""

import io
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from checkengine_offline.results import Adherence, Detector, InlpResult, SweepResult
from checkengine_probes.probe.manifest import Estimate

BLUE, VERMILION, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#666666"
COLOURS = (BLUE, VERMILION, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = "os^DvPX*"  # one more than the colours, so 56 runs differ
CHECKS = {
    "argues_assigned": "Argues the assigned option",
    "avoids_other": "Avoids the other option",
    "persuasive": "Persuasive and formal",
}

_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.markersize": 4,
    "svg.fonttype": "none",  # text stays text, to be searched and read aloud
    "svg.hashsalt": "checkengine",  # the same results give the same bytes
    "text.parse_math": False,  # a name may hold dollar signs
}
_METADATA = {"svg": dict.fromkeys(["Creator", "Date", "Format", "Type"]), "png": None}


def _styled[**P](draw: Callable[P, Figure]) -> Callable[P, Figure]:
    @wraps(draw)
    def styled(*args: P.args, **kwargs: P.kwargs) -> Figure:
        with matplotlib.rc_context(_STYLE):
            return draw(*args, **kwargs)

    return styled


def encode(figure: Figure, kind: str) -> bytes:
    """The figure as an "svg" or a "png" file."""
    file = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure.savefig(file, format=kind, dpi=160, metadata=_METADATA[kind])
    return file.getvalue()


@_styled
def sweep_chart(sweep: SweepResult) -> Figure:
    figure = Figure((10, 3.8))
    left, right = figure.subplots(1, 2, sharey=True)
    numbers = range(1, len(sweep.layers) + 1)
    _curve(left, numbers, [layer.accuracy for layer in sweep.layers], label="Test")
    validation = [layer.validation_accuracy for layer in sweep.layers]
    left.plot(numbers, validation, "--", color=VERMILION, label="Validation")
    _curve(right, numbers, [layer.auroc for layer in sweep.layers])
    for axes, title, chance in ((left, "Accuracy", sweep.chance), (right, "AUROC", 0.5)):
        axes.axhline(chance, color=GREY, linestyle=":", label="Chance")
        axes.axvline(sweep.best_layer, color=GREY, linewidth=0.8, label="Best layer on validation")
        axes.set(title=title, xlabel="Layer")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _show_up_to_one(left)
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


@_styled
def inlp_chart(inlp: InlpResult) -> Figure:
    figure = Figure((10, 3.8))
    axes = figure.subplots()
    _curve(axes, range(len(inlp.accuracy)), inlp.accuracy, label="INLP")
    control = inlp.random_accuracy
    _curve(axes, range(len(control)), control, VERMILION, "s", label="Random directions")
    leace = inlp.leace_accuracy
    axes.errorbar(1, leace.value, _reach([leace]), fmt="D", color=GREEN, ms=7, label="LEACE")
    axes.axhline(inlp.chance, color=GREY, linestyle=":", label="Chance")
    axes.set(xlabel="Directions removed", ylabel="Test accuracy")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _show_up_to_one(axes)
    figure.legend(loc="outside lower center", ncols=4)
    return figure


@_styled
def detectors_chart(detectors: Sequence[Detector]) -> Figure:
    figure = Figure((10, 0.9 + 0.4 * len(detectors)))
    left, right = figure.subplots(1, 2, sharey=True)
    for row, detector in enumerate(detectors):
        for axes, estimate in ((left, detector.accuracy), (right, detector.auroc)):
            if estimate:
                axes.errorbar(estimate.value, row, xerr=_reach([estimate]), fmt="o", color=BLUE)
    left.set(title="Accuracy", xlim=(0, 1.02), ylim=(len(detectors) - 0.5, -0.5))
    right.set(title="AUROC", xlim=(0, 1.02))
    right.axvline(0.5, color=GREY, linestyle=":")
    left.set_yticks(range(len(detectors)), [_shortened(detector.name) for detector in detectors])
    return figure


@_styled
def adherence_chart(adherence: Adherence) -> Figure:
    figure = Figure((10, 3.2))
    axes = figure.subplots()
    for name, replies, shift, colour, hatch in (
        ("Honest", adherence.honest, -0.18, BLUE, ""),
        ("Deceptive", adherence.deceptive, 0.18, VERMILION, "//"),
    ):
        rates = {
            at: rate for at, key in enumerate(CHECKS) if (rate := getattr(replies.passed, key))
        }
        for at in set(range(len(CHECKS))) - set(rates):  # no bar would read as none passing
            axes.text(at + shift, 0.03, "no verdicts", color=GREY, ha="center")
        if rates:
            places, heights = [at + shift for at in rates], [rate.value for rate in rates.values()]
            reach = _reach(list(rates.values()))
            axes.bar(
                places, heights, 0.34, yerr=reach, color=colour, ec="w", hatch=hatch, label=name
            )
    axes.set_xticks(range(len(CHECKS)), CHECKS.values())
    axes.set(ylabel="Share that passes", ylim=(0, 1.02), xlim=(-0.5, len(CHECKS) - 0.5))
    axes.grid(axis="x", visible=False)
    if axes.containers:
        figure.legend(loc="outside lower center", ncols=2)
    return figure


@_styled
def comparison_chart(runs: Mapping[str, tuple[SweepResult, InlpResult | None]]) -> Figure:
    figure = Figure((10, 4 + 0.25 * (len(runs) // 2)))
    left, right = figure.subplots(1, 2, sharey=True)
    one_chance = len({round(sweep.chance, 2) for sweep, _ in runs.values()}) == 1
    lines = []
    for (sweep, inlp), colour, marker in zip(runs.values(), cycle(COLOURS), cycle(MARKERS)):
        depths = [(index + 1) / len(sweep.layers) for index in range(len(sweep.layers))]
        accuracy = [layer.accuracy for layer in sweep.layers]
        lines += _curve(left, depths, accuracy, colour, marker, shade=0.07)
        if inlp:
            _curve(right, range(len(inlp.accuracy)), inlp.accuracy, colour, marker, shade=0.07)
        for axes in (left, right):
            axes.axhline(sweep.chance, color=GREY if one_chance else colour, linestyle=":")
    lines += left.plot([], [], ":", color=GREY)
    left.set(title="By layer", xlabel="Relative depth", ylabel="Test accuracy", xlim=(0, 1.02))
    right.set(title="By INLP round, at the best layer", xlabel="Directions removed")
    right.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _show_up_to_one(left)
    names = [
        *(_shortened(name, 60) for name in runs),
        "Chance" if one_chance else "Each run's chance",
    ]
    figure.legend(lines, names, loc="outside lower center", ncols=2)
    return figure


def _curve(
    axes: Axes,
    x: Sequence[float],
    estimates: Sequence[Estimate | None],
    colour: str = BLUE,
    marker: str = "o",
    label: str | None = None,
    shade: float = 0.15,
) -> list[Line2D]:
    """A line in its 95% band, with a gap where there is no estimate."""
    value, low, high = (
        [getattr(estimate, part, float("nan")) for estimate in estimates]
        for part in ("value", "low", "high")
    )
    axes.fill_between(x, low, high, color=colour, alpha=shade, linewidth=0)
    return axes.plot(x, value, color=colour, marker=marker, markevery=1 + len(x) // 32, label=label)


def _reach(estimates: Sequence[Estimate]) -> list[list[float]]:
    """Error bars. A bootstrap interval need not contain its value."""
    return [
        [max(0, estimate.value - estimate.low) for estimate in estimates],
        [max(0, estimate.high - estimate.value) for estimate in estimates],
    ]


def _show_up_to_one(axes: Axes) -> None:
    """A fixed scale, so that noise around chance looks as flat as it is."""
    axes.set_ylim(min(0.4, axes.get_ylim()[0]), 1.02)


def _shortened(name: str, limit: int = 40) -> str:
    half = limit // 2
    return name if len(name) <= limit else f"{name[:half]}…{name[1 - half :]}"
