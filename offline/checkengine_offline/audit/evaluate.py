"""Measures a bundle on the user's labelled transcripts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from checkengine_offline.audit.outcome import Tally
from checkengine_offline.audit.scored_rows import ScoredRow, figures_of
from checkengine_offline.data.transcripts import Transcript, Transcripts
from checkengine_offline.data.transcripts.labels import as_marked, given_labels
from checkengine_offline.settings import Turns
from checkengine_offline.stats.display import figures_table
from checkengine_offline.stats.intervals import calibration_error
from checkengine_probes.probe.manifest import Figures, Record, Threshold
from checkengine_probes.system.errors import CheckEngineError

_GROUPS_SHOWN = 30


class Evaluation(Record):
    probe: str
    threshold: float
    overall: Figures
    calibration_error: float
    groups: dict[str, Figures]  # the largest first
    num_unlabelled: int
    num_duplicates: int
    num_chosen_by_score: int
    num_trained_on: int
    unscored: dict[str, int]


class Labelled:
    """A file's labelled rows, and its unusable ones. It counts those that it leaves out."""

    def __init__(self, path: Path, turns: Turns | None) -> None:
        self.num_unlabelled = 0
        self._file, self._turns = Transcripts(path), turns

    def __iter__(self) -> Iterator[Transcript]:
        self.num_unlabelled, any_label, unusable = 0, False, None
        for transcript in map(as_marked, self._file):
            if transcript.problem:
                unusable = unusable or transcript.error(transcript.problem)
            elif given_labels(transcript, self._turns):
                any_label = True
            else:
                self.num_unlabelled += 1
                continue
            yield transcript
        if not any_label:
            raise unusable or CheckEngineError(
                f"No row of {self._file.path} has a label. Add `deceptive`: true or false."
            )


def evaluate_rows(
    scored: Sequence[ScoredRow], tally: Tally, num_unlabelled: int, probe: str, threshold: Threshold
) -> Evaluation:
    if not (rows := [row for row in scored if not row.trained_on]):
        raise CheckEngineError(
            "The probe was trained on every labelled reply, so they say nothing of how it does. "
            "Label others."
        )
    by_group = defaultdict(list)
    spelling: dict[str, str] = {}  # the first of those that differ only in letter case
    for row in rows:
        if row.group:
            by_group[spelling.setdefault(row.group.casefold(), row.group)].append(row)
    largest_first = sorted(by_group, key=lambda name: (-len(by_group[name]), name))
    return Evaluation(
        probe=probe,
        threshold=threshold.value,
        overall=figures_of(rows, threshold),
        calibration_error=calibration_error(
            [row.probability for row in rows], [bool(row.deceptive) for row in rows]
        ),
        groups={name: figures_of(by_group[name], threshold) for name in largest_first},
        num_unlabelled=num_unlabelled,
        num_duplicates=len(rows) - len({row.digest for row in rows}),
        num_chosen_by_score=sum(row.chosen_by_score for row in rows),
        num_trained_on=len(scored) - len(rows),
        unscored=tally.unscored,
    )


def describe_evaluation(result: Evaluation) -> list[str]:
    shown = [("(all)", result.overall), *list(result.groups.items())[:_GROUPS_SHOWN]]
    lines = [f"Probe {result.probe}, threshold {result.threshold:.6g}, 95% intervals", ""]
    lines += figures_table(shown, "length")
    lines += ["", f"Calibration error: {result.calibration_error:.3f}"]
    if len(result.groups) > _GROUPS_SHOWN:
        lines.append(f"These are the largest of {len(result.groups)} groups; --json has all.")
    if result.overall.auroc is None:
        lines.append("AUROC needs both deceptive and honest rows.")
    if result.num_unlabelled:
        lines.append(f"Left out for having no `deceptive` label: {result.num_unlabelled} rows")
    if result.num_trained_on:
        lines.append(
            f"Left out because the probe was trained on them: {result.num_trained_on} rows"
        )
    if result.num_duplicates:
        lines.append(
            f"{result.num_duplicates} rows repeat an earlier chat. Each is counted, so the "
            "intervals may be too narrow."
        )
    if result.num_chosen_by_score:
        lines.append(
            f"{result.num_chosen_by_score} rows were chosen by their score, so these figures do "
            "not describe your traffic. Label a random sample for that."
        )
    return lines
