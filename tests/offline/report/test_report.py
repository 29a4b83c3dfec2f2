import json
import re
from xml.etree import ElementTree

import pytest
from matplotlib.image import imread
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

from checkengine.cli import app
from checkengine_offline.report import charts, write_comparison, write_report
from checkengine_offline.results import Results, load_results
from checkengine_probes.system.errors import CheckEngineError
from tests.support.outside import program
from tests.support.planted import made_up_results

MARKUP = "_</svg><img src=x>$\\no$ {{7*7}} é"
BARE = Results(model="acme/bare", recipe="default", command="checkengine train")


@pytest.fixture
def runs(tmp_path):
    made_up_results("acme/small", 8, 0.6, 0).save(tmp_path / "a" / "results.json")
    made_up_results(MARKUP, 28, 0.9, 100).save(tmp_path / "b" / "results.json")
    return tmp_path / "a", tmp_path / "b"


def test_report_in_a_browser_is_whole_offline_and_keeps_text_as_text(tmp_path):
    path = tmp_path / "report.html"
    write_report(made_up_results(MARKUP, text=MARKUP), path)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"), args=["--disable-background-networking"]
        )
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert requests == [path.as_uri()]
        assert page.locator("img, script, link").count() == 0
        assert page.locator("figure svg").count() == 4
        assert MARKUP in page.locator("svg text").all_text_contents()
        assert page.inner_text("h1").endswith(MARKUP)
        text = page.inner_text("main")
        for fact in ("layer 16 of 24", "12 directions", "not certified", "0.613", "0.917", "1,312"):
            assert fact in text

        assert page.inner_text(".tokens") == f"The capital is {MARKUP}."
        colours = page.locator(".tokens span").evaluate_all(
            "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
        )
    none, away, weak, strong, _ = ([*map(float, re.findall(r"[\d.]+", c))] for c in colours)
    assert away[2] > away[0]
    assert strong[0] > strong[2]
    assert 0 == none[3] < weak[3] < away[3] < strong[3]


def test_report_of_a_small_run_says_what_is_missing(tmp_path):
    write_report(BARE, tmp_path / "report.html")
    assert "Not in this run: a served probe, the layer" in (tmp_path / "report.html").read_text()


def test_report_does_not_pass_chance_off_as_a_finding(tmp_path):
    weak = made_up_results(peak=0.53, num_directions=0)
    write_report(BARE.model_copy(update={"sweep": weak.sweep, "inlp": weak.inlp}), tmp_path / "r")
    text = " ".join((tmp_path / "r").read_text().split())
    assert "which is not clearly above chance" in text
    assert "<b>no direction</b>" in text


def test_comparison_overlays_by_relative_depth_and_by_round():
    small, large = made_up_results(num_layers=4), made_up_results(num_layers=8, num_directions=3)
    figure = charts.comparison_chart({"s": (small.sweep, None), "l": (large.sweep, large.inlp)})
    by_layer, by_round = ([li for li in a.lines if li.get_marker() != "None"] for a in figure.axes)
    assert list(by_layer[0].get_xdata()) == [0.25, 0.5, 0.75, 1]
    assert list(by_layer[1].get_ydata()) == [layer.accuracy.value for layer in large.sweep.layers]
    assert list(by_round[0].get_xdata()) == [0, 1, 2, 3]
    assert by_round[0].get_color() == by_layer[1].get_color() != by_layer[0].get_color()


def test_compare_command_writes_a_page(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made_up_results("acme/small").save(tmp_path / "c.json")
    assert CliRunner().invoke(app, ["compare", "a", "b", "c.json"]).exit_code == 0
    page = (tmp_path / "comparison.html").read_text()
    for fact in ("acme/small (a)", "acme/small (c.json)", "more than 100", "19 of 28"):
        assert fact in page
    assert "<img" not in page


def test_comparison_as_a_figure(runs, tmp_path):
    write_comparison(runs, tmp_path / "figure.svg")
    assert {"acme/small", MARKUP} <= set(
        ElementTree.parse(tmp_path / "figure.svg").getroot().itertext()
    )
    write_comparison(runs, tmp_path / "figure.PNG")
    assert imread(tmp_path / "figure.PNG").std() > 0


def test_comparison_refuses_with_the_cause(runs, tmp_path):
    with pytest.raises(CheckEngineError, match=r"must end in \.html"):
        write_comparison(runs, runs[0] / "results.json")
    with pytest.raises(CheckEngineError, match=r"There is no .*results\.json"):
        write_comparison([tmp_path], tmp_path / "out.html")
    BARE.save(runs[1] / "results.json")
    with pytest.raises(CheckEngineError, match="acme/bare has no layer sweep"):
        write_comparison(runs, tmp_path / "out.html")
    assert not (tmp_path / "out.html").exists()


def test_results_survive_a_round_trip(tmp_path):
    made_up_results(text=MARKUP).save(tmp_path / "results.json")
    assert load_results(tmp_path) == made_up_results(text=MARKUP)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not JSON"),
        ("[]", "no format_version"),
        ('{"format_version": 1}', "model: Field required"),
        (json.dumps({"format_version": 2}), "newer than this release"),
    ],
)
def test_unreadable_results_name_the_cause(tmp_path, text, cause):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(CheckEngineError, match=cause):
        load_results(tmp_path)
