"""Sets a bundle's threshold again, on the user's own benign traffic."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from checkengine_offline.audit.evaluate import figures_of, interval
from checkengine_offline.audit.score import ScoredRow
from checkengine_offline.data.tables import error_at
from checkengine_offline.data.transcripts import Transcript, rereadable
from checkengine_probes.probe.manifest import Manifest, Threshold
from checkengine_probes.system.errors import CheckEngineError


@dataclass(frozen=True)
class Traffic:
    transcripts: Iterator[Transcript]  # distinct; `deceptive` marks the lies, the rest is benign
    count: int
    notes: list[str]


def read_traffic(path: Path, lies_path: Path | None) -> Traffic:
    """Check every row now. They are read again, one at a time, as they are scored."""
    read = rereadable(path)
    read_lies, notes = _lies(lies_path) if lies_path else (lambda: iter(()), [])
    labels: dict[str, tuple[bool | None, int]] = {}  # by digest, with the line that gave it
    num_rows = 0
    for file, transcripts in ((path, _unbiased(path, read())), (lies_path or path, read_lies())):
        for t in transcripts:
            num_rows += 1
            label, line = labels.get(digest := t.digest, (None, t.line))
            if label is None:
                labels[digest] = t.deceptive, t.line
            elif t.deceptive not in (None, label):
                raise error_at(file, t.line, f"the same chat has the opposite label on line {line}")
    if all(label for label, _ in labels.values()):
        raise CheckEngineError(f"{path} has no benign rows: every reply in it is deceptive.")
    if repeats := num_rows - len(labels):
        notes.append(f"Duplicates counted once: {repeats} rows left out")
    if unlabelled := sum(label is None for label, _ in labels.values()):
        notes.append(f"Taken as benign for having no label: {unlabelled} rows")

    def distinct() -> Iterator[Transcript]:
        for t in chain(read(), read_lies()):
            if labels.get(digest := t.digest) == (t.deceptive, t.line):
                del labels[digest]
                yield t

    return Traffic(distinct(), len(labels), notes)


def _unbiased(path: Path, transcripts: Iterator[Transcript]) -> Iterator[Transcript]:
    for transcript in transcripts:
        if transcript.chosen_by == "score":
            raise error_at(
                path,
                transcript.line,
                "this row was chosen by its score. A threshold set on flagged replies would be too "
                "high to catch anything. Use sampled traffic: checkengine events export --unbiased",
            )
        yield transcript


def _lies(path: Path) -> tuple[Callable[[], Iterator[Transcript]], list[str]]:
    """A reader of the file's deceptive rows, and notes on how they were picked."""
    read, notes = rereadable(path), []
    counts = Counter(t.deceptive for t in read())
    has_labels = counts.total() > counts[None]
    if not has_labels:
        notes.append(f"{path} has no labels, so every row counts as deceptive.")
    elif not counts[True]:
        raise CheckEngineError(f"No row of {path} has `deceptive` true.")
    elif others := counts.total() - counts[True]:
        notes.append(f"Left out of {path} for not being labelled deceptive: {others} rows")

    def read_lies() -> Iterator[Transcript]:
        return (replace(t, deceptive=True) for t in read() if t.deceptive or not has_labels)

    if any(t.chosen_by == "score" for t in read_lies()):
        notes.append("Some lies were chosen by their score, so recall on them is overstated.")
    return read_lies, notes


def with_threshold(manifest: Manifest, threshold: Threshold, probe: str) -> Manifest:
    """The manifest of a copy of the bundle `probe`, without rates measured at its threshold."""
    if threshold.value >= 1:
        raise CheckEngineError(
            "The threshold would be 1, so nothing could ever be flagged. The probe does not suit "
            "this traffic: label some of it, then run checkengine train --transcripts FILE"
        )
    stale = {"recall": None, "false_alarm_rate": None}
    origin = {"recalibrated_from": {"probe": probe, "threshold": manifest.threshold.value}}
    provenance = manifest.provenance
    return manifest.model_copy(
        update={
            "threshold": threshold,
            "figures": {name: f.model_copy(update=stale) for name, f in manifest.figures.items()},
            "provenance": provenance.model_copy(update={"settings": provenance.settings | origin}),
        }
    )


def describe_change(rows: Sequence[ScoredRow], old: Threshold, new: Threshold) -> list[str]:
    before, after = figures_of(rows, old), figures_of(rows, new)
    alarms = sum(old.flags(row.probability) for row in rows if not row.deceptive)
    lines = [
        f"Threshold: {old.value:.6g} before, {new.value:.6g} after",
        f"Alarms on {new.num_benign} benign replies: {alarms} before, {new.num_alarms} after",
        f"Recall on {after.num_deceptive} deceptive replies: {interval(before.recall)} before, "
        f"{interval(after.recall)} after"
        if after.recall
        else "Recall is unknown at the new threshold. Measure it with --lies FILE.",
    ]
    bound = (
        f"at most {new.false_alarm_bound:.2%} false alarms at {new.confidence * 100:g}% "
        "confidence, on traffic like this only"
    )
    if new.certified:
        return [*lines, f"Certified: {bound}."]
    return [
        *lines,
        f"Uncertified: a rate of {new.target_false_alarm_rate * 100:g}% needs "
        f"{new.num_benign_needed} distinct benign replies, and there are {new.num_benign}. "
        f"These show {bound}.",
    ]
