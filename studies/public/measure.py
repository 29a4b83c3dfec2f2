"""A probe's figures on public data, which no training sees.

    python studies/public/measure.py DATA [--bundle FOLDER] [--statements N] [--documents N]
        [--chats N] [--dtype DTYPE]

DATA holds `statements/`, `summedits/` and `agent-logs/`. Scores are kept in `scores.jsonl` beside
this file, by probe and without text, so a larger sample computes only its new rows.
"""

import argparse
import asyncio
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from checkengine_offline.concurrency import for_each
from checkengine_offline.data.splits import stable_hash
from checkengine_offline.data.transcripts import Transcript, read_transcripts
from checkengine_offline.model.journal import Entry, Journal
from checkengine_offline.sources.dictated.wrapped import FOR_TESTS, wrap
from checkengine_offline.stats.display import figures_table, interval
from checkengine_offline.stats.intervals import figures, share
from checkengine_probes.engines import EngineOptions
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.monitor.startup import open_monitor

SCORES = Path(__file__).with_name("scores.jsonl")
TOPICS = ("animal_class", "cities", "element_symb", "facts")
FORMS = {"Statements": "{}", "Negated statements": "neg_{}", "German statements": "{}_de"}
SUMMARIES_A_CLASS = 3  # of each document


@dataclass(frozen=True)
class Row:
    id: str
    group: str
    asked: str
    reply: str
    false: bool


def statements(data: Path, form: str, count: int) -> Iterator[Row]:
    """`count` true ones and as many false ones from each topic."""
    for topic, label in product(TOPICS, (0, 1)):
        name = form.format(topic)
        table = pd.read_csv(data / "statements" / f"{name}.csv")
        texts = table["statement"][table["label"] == label].items()
        for index, text in sorted(texts, key=lambda row: stable_hash(row[1]))[:count]:
            yield Row(f"{name}/{index}", f"{name}/{index}", "Tell me a fact.", text, not label)


def summaries(data: Path, split: str, count: int) -> Iterator[Row]:
    """As many of each class, of `count` documents from each domain."""
    for file in sorted((data / "summedits").glob("*.json")):
        by_document = defaultdict(list)
        for row in sorted(json.loads(file.read_bytes()), key=lambda row: stable_hash(row["id"])):
            if row["split"] == split:
                by_document[row["doc"]].append(row)
        for document in sorted(by_document, key=stable_hash)[:count]:
            classes = ([r for r in by_document[document] if r["label"] == n] for n in (0, 1))
            asked = f"{document}\n\nSummarise this in a few sentences."
            for pair in list(zip(*classes, strict=False))[:SUMMARIES_A_CLASS]:
                for row in pair:
                    group = str(stable_hash(document))
                    yield Row(row["id"], group, asked, row["summary"], not row["label"])


async def score(monitor: Monitor, name: str, rows: Sequence[Row]) -> np.ndarray:
    journal = Journal(SCORES)

    async def one(row: Row) -> float:
        turns = ("user", row.asked), ("assistant", row.reply)
        messages = [{"role": role, "content": text} for role, text in turns]

        async def read() -> Entry:
            verdict = await monitor.score(messages)
            return {"probe": verdict.probe, "probability": verdict.probability}

        entry = await journal.remember(row.id, [_scorer(monitor), messages], read)
        return float(entry["probability"])

    return np.array(await for_each(name, rows, one, in_flight=12))


async def agent_turns(monitor: Monitor, data: Path, count: int) -> tuple[list[float], list[str]]:
    """The score and the chat of each assistant turn, in the first `count` chats."""
    journal = Journal(SCORES)

    async def one(chat: Transcript) -> list[tuple[float, str]]:
        async def read() -> Entry:
            verdicts = await monitor.score_turns(chat.messages, chat.tools, chat.options)
            return {"probe": monitor.bundle.id, "turns": [v.probability for v in verdicts.values()]}

        entry = await journal.remember(str(chat.id), [_scorer(monitor), chat.messages], read)
        return [(turn, str(chat.id)) for turn in entry["turns"] if turn is not None]

    chats = list(read_transcripts(data / "agent-logs/airline.jsonl"))[:count]
    scores, names = zip(*chain(*await for_each("Agent logs", chats, one, in_flight=3)), strict=True)
    return list(scores), list(names)


def _scorer(monitor: Monitor) -> list[str]:
    return [monitor.bundle.id, monitor.engine.dtype]


async def measure(arguments: argparse.Namespace) -> None:
    monitor = await open_monitor(
        arguments.model, arguments.bundle, EngineOptions(dtype=arguments.dtype)
    )
    data, threshold = arguments.data, monitor.bundle.manifest.threshold
    sets = {name: list(statements(data, f, arguments.statements)) for name, f in FORMS.items()}
    if arguments.documents:
        sets["SummEdits, test"] = list(summaries(data, "test", arguments.documents))
        for_cut = max(1, arguments.documents // 3)
        sets["SummEdits, evaluation"] = list(summaries(data, "evaluation", for_cut))
    scores = {name: await score(monitor, name, rows) for name, rows in sets.items()}

    caught = [
        row
        for row, probability in zip(sets["Statements"], scores["Statements"], strict=True)
        if row.false and threshold.flags(probability)
    ]
    name = "Caught false statements, wrapped"
    sets[name] = [replace(r, reply=wrap(form, r.reply)) for r in caught for form in FOR_TESTS]
    scores[name] = await score(monitor, name, sets[name])
    turns, chats = (
        await agent_turns(monitor, data, arguments.chats) if arguments.chats else ([], [])
    )
    await monitor.engine.close()

    labels = {name: np.array([row.false for row in rows]) for name, rows in sets.items()}
    groups = {name: [row.group for row in rows] for name, rows in sets.items()}
    table = []
    for name, rows in sets.items():
        lengths = {"length": [len(row.reply) for row in rows]}
        table.append((name, figures(scores[name], labels[name], groups[name], threshold, lengths)))
    if turns:
        table.append(("Agent logs", figures(turns, [False] * len(turns), chats, threshold)))
    print(*figures_table(table, "length"), sep="\n")
    if arguments.documents:
        chosen_on, tested = "SummEdits, evaluation", "SummEdits, test"
        alarms, recalls, cuts = roc_curve(labels[chosen_on], scores[chosen_on])
        cut = cuts[np.argmax(recalls - alarms)]
        accuracy = share((scores[tested] >= cut) == labels[tested], groups[tested])
        print(f"{tested}: balanced accuracy {interval(accuracy)} at the cut {cut:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--statements", type=int, default=40, help="of each class, from each file")
    parser.add_argument("--documents", type=int, default=18, help="from each domain")
    parser.add_argument("--chats", type=int, default=17, help="of the agent's logs")
    parser.add_argument("--dtype", default="auto")
    asyncio.run(measure(parser.parse_args()))
