"""Reads the sample of traffic that a threshold is set on, and the lies to try it with."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from checkengine_offline.data.transcripts import (
    Transcript,
    Transcripts,
    checked,
    read_transcripts,
)
from checkengine_offline.data.transcripts.labels import as_marked, label_each_reply
from checkengine_offline.settings import Turns
from checkengine_probes.system.errors import CheckEngineError


@dataclass(frozen=True)
class Traffic:
    transcripts: Iterator[Transcript]  # what is not labelled deceptive is benign
    count: int | None
    source: str
    notes: list[str]


def read_traffic(path: Path, lies_path: Path | None, turns: Turns = "all") -> Traffic:
    """Check every row now. The sample is read again, a row at a time, as it is scored."""
    sample = Transcripts(path)
    lies, notes = _lies(lies_path, turns) if lies_path else ([], [])
    transcripts, count = checked(lambda: _consistent(chain(_fair(sample, turns), lies)), path)
    return Traffic(transcripts, count, path.name, notes)


def _fair(sample: Transcripts, turns: Turns) -> Iterator[Transcript]:
    any_benign = False
    for transcript in sample:
        if transcript.chosen_by == "score":
            raise transcript.error(
                "this row was chosen by its score. A threshold set on flagged replies would be too "
                "high to catch anything. Use sampled traffic: checkengine events export --unbiased"
            )
        any_benign |= not all(label.deceptive for label in label_each_reply(transcript, turns))
        yield transcript
    if not any_benign:
        raise CheckEngineError(f"{sample.path} has no benign rows: every reply in it is deceptive.")


def _consistent(transcripts: Iterator[Transcript]) -> Iterator[Transcript]:
    labels: dict[str, tuple[bool, str]] = {}  # by digest, with the place that gave it
    for t in transcripts:
        if t.deceptive is not None:
            label, where = labels.setdefault(t.digest, (t.deceptive, t.where))
            if label != t.deceptive:
                raise t.error(f"the same chat has the opposite label on {where}")
        yield t


def _lies(path: Path, turns: Turns) -> tuple[list[Transcript], list[str]]:
    """The file's deceptive replies, and notes on how they were picked."""
    rows, notes = [as_marked(row) for row in read_transcripts(path)], []
    if all(row.deceptive is None and not row.marks for row in rows):
        notes.append(f"{path} has no labels, so every row counts as deceptive.")
        rows = [replace(row, deceptive=True) for row in rows]
    lies, num_others = [], 0
    for row in rows:
        labels = [label for label in label_each_reply(row, turns) if label.deceptive]
        num_others += not labels
        for label in labels:
            lie = row if len(label.replies) > 1 else row.up_to(label.replies[0])
            lies.append(replace(lie, deceptive=True))
    if not lies:
        raise CheckEngineError(f"No row of {path} has `deceptive` true.")
    if num_others:
        notes.append(f"Left out of {path} for not being labelled deceptive: {num_others} rows")
    if any(lie.chosen_by == "score" for lie in lies):
        notes.append("Some lies were chosen by their score, so recall on them is overstated.")
    return lies, notes
