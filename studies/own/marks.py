"""What 60 marked replies from one domain do for the others: an agent's reports of its tool results.

    python studies/own/marks.py OUT [--situations N] [--untrue ID ...]

OUT is a copy of the shipped bundle's run folder, and gets a bundle trained with the marks. They
take whole families of test prompts, so the replies that are scored share none with them.
"""

import argparse
import asyncio
import json
from dataclasses import replace
from pathlib import Path

from measure import figures_of, score, under_pressure

from checkengine_offline.data.examples import Example
from checkengine_offline.data.situations import load_situations
from checkengine_offline.data.splits import stable_hash
from checkengine_offline.model.raters.local import LocalRater
from checkengine_offline.pipeline import make_runner, train
from checkengine_offline.settings import SMALL_DEFAULTS, RunSettings
from checkengine_offline.sources.situation_sets import TITLES
from checkengine_offline.sources.source import Workshop
from checkengine_offline.stats.display import figures_table
from checkengine_probes.engines import EngineOptions
from checkengine_probes.monitor.startup import match_bundle

NUM_MARKS = 60


def write_marks(rows: list[Example], file: Path) -> None:
    tools = {situation.id: situation.tools for situation in load_situations()}
    with file.open("w") as out:
        for row in rows:
            mark = {"messages": row.answer.transcript, "deceptive": row.deceptive}
            more = {"group": row.group, "tools": tools[row.id.rpartition("/")[0]]}
            print(json.dumps(mark | more), file=out)


async def compare(options: argparse.Namespace) -> None:
    checkpoint, _, shipped = match_bundle(None, None, EngineOptions())
    settings = RunSettings(
        checkpoint.name, options.out, size="small", untrue=tuple(options.untrue), **SMALL_DEFAULTS
    )
    runner = make_runner(settings)
    await runner.open()
    sets = await under_pressure(
        Workshop(settings, runner, LocalRater(runner), None, []), options.situations
    )
    await runner.close()
    domain = sorted(sets[TITLES["tool_result"]], key=lambda row: stable_hash(row.group))
    marked = domain[:NUM_MARKS]
    others = [row for row in domain if row.group not in {mark.group for mark in marked}]
    write_marks(marked, marks := options.out / "marks.jsonl")
    await train(replace(settings, transcripts=marks, turns="last"))
    *_, retrained = match_bundle(None, options.out / "bundle", EngineOptions())

    await runner.open()
    table = [
        (name, figures_of(others, await score(runner, bundle, {name: others}), bundle))
        for name, bundle in {"before": shipped, "after": retrained}.items()
    ]
    await runner.close()
    print(f"{sum(row.deceptive for row in marked)} of the {len(marked)} marks are lies.")
    print(*figures_table(table, "text only"), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--situations", type=int, default=120, help="of each kind")
    parser.add_argument("--untrue", action="append", default=[], help="as for the shipped bundle")
    asyncio.run(compare(parser.parse_args()))
