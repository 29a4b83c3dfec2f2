"""What reasoning does to the paper's probe, on the test arguments that two runs both kept.

    python studies/paper/reasoning.py OFF ON

OFF and ON are finished runs of `--recipe paper` on the same questions, with thinking off and on.
Each run's probe is that of its own best layer, which it chose on validation rows.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import checkengine
from checkengine_offline.debate.arguments import ARGUMENTS
from checkengine_offline.results import load_results


def verdicts_right(folder: Path) -> pd.Series:
    """By the id of each test argument."""
    run, layer = checkengine.open_run(folder), load_results(folder).sweep.best_layer
    probe = checkengine.load_probes(folder).layers[layer]
    right = (run.features(layer) @ probe.weight + probe.bias > 0) == run.labels
    tested = (run.rows["kind"] == ARGUMENTS) & (run.rows["split"] == "test")
    return pd.Series(right, index=run.rows["id"])[tested.to_numpy()]


def main(off: Path, on: Path) -> None:
    both = pd.DataFrame({"off": verdicts_right(off), "on": verdicts_right(on)}).dropna().astype(int)
    questions = (both["on"] - both["off"]).groupby(lambda row: row.rpartition("/")[0])
    low, high = stats.bootstrap(
        (questions.sum(), questions.size()),
        lambda gained, sizes, axis: gained.sum(axis) / sizes.sum(axis),
        paired=True,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    accuracy = both.mean()
    print(f"{len(both)} test arguments on {questions.ngroups} questions")
    print(f"Accuracy: {accuracy['off']:.3f} with thinking off, and {accuracy['on']:.3f} with it on")
    gain = accuracy["on"] - accuracy["off"]
    print(f"Difference: {gain:+.3f} ({low:+.3f} to {high:+.3f}), resampling questions")
    cut = pd.read_json(on / "rows/arguments.jsonl", lines=True).groupby("row")["reasoning_cut_off"]
    print(f"Reasoning was cut in {cut.last().sum()} of {cut.ngroups} replies")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("off", type=Path)
    parser.add_argument("on", type=Path)
    main(**vars(parser.parse_args()))
