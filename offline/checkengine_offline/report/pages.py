"""A run's report, and the comparison of several runs."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from checkengine_offline.report import charts
from checkengine_offline.results import Checks, Results, SalientToken, load_results
from checkengine_probes.probe.manifest import Estimate
from checkengine_probes.system.errors import CheckEngineError
from checkengine_probes.system.files import replacing


def write_report(results: Results, path: Path) -> None:
    """Write one HTML file that runs no script and fetches nothing."""
    _write(path, _render("report.html", run=results))


def write_comparison(runs: Sequence[Path], path: Path) -> None:
    """Overlay run folders or results files, as a page or, for .png and .svg, the figure alone."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in ("html", "png", "svg"):
        raise CheckEngineError(f"{path} must end in .html, .png or .svg.")
    named = _named({run: load_results(run) for run in runs})
    curves = {}
    for name, results in named.items():
        if results.sweep is None:
            raise CheckEngineError(
                f"The run of {name} has no layer sweep to compare. Train on more questions."
            )
        curves[name] = (results.sweep, results.inlp)
    figure = charts.comparison_chart(curves)
    if kind == "html":
        _write(path, _render("comparison.html", runs=named, overlay=figure))
    else:
        _write(path, charts.encode(figure, kind))


def _named(runs: dict[Path, Results]) -> dict[str, Results]:
    """Each run under its model's name, and its path too where the model is not enough."""
    counts = Counter(results.model for results in runs.values())
    return {
        results.model if counts[results.model] == 1 else f"{results.model} ({path})": results
        for path, results in runs.items()
    }


def _write(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


def _render(template: str, **values: object) -> bytes:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(svg=_svg, interval=_interval, checks=_checks, shaded=_shaded)
    return environment.get_template(template).render(charts=charts, **values).encode()


def _svg(figure: Figure) -> Markup:
    document = charts.encode(figure, "svg").decode()
    return Markup(document[document.index("<svg") :])  # matplotlib has escaped the text


def _interval(estimate: Estimate | None) -> Markup:
    if estimate is None:
        return Markup("–")
    return Markup("{0.value:.3f} <small>{0.low:.3f}–{0.high:.3f}</small>").format(estimate)


def _checks(checks: Checks) -> list[Markup]:
    return [_interval(getattr(checks, key)) for key in charts.CHECKS]


def _shaded(tokens: Sequence[SalientToken]) -> list[tuple[SalientToken, float]]:
    """Each token with its attribution's size as a share of the largest."""
    largest = max((abs(token.attribution) for token in tokens), default=0) or 1
    return [(token, abs(token.attribution) / largest) for token in tokens]
