"""Measures a bundle on the user's labelled transcripts."""

from collections import defaultdict
from collections.abc import Sequence

from checkengine_offline.audit.score import ScoredRow, Tally
from checkengine_offline.stats.intervals import calibration_error, figures
from checkengine_probes.probe.manifest import Estimate, Figures, Record, Threshold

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
    unscored: dict[str, int]


def figures_of(rows: Sequence[ScoredRow], threshold: Threshold) -> Figures:
    """Rows without a group count as independent, except for copies of one chat."""
    return figures(
        [row.probability for row in rows],
        [row.deceptive for row in rows],
        [row.group or row.digest for row in rows],
        threshold,
        {"length": [row.num_tokens for row in rows]},
    )


def evaluate_rows(
    rows: Sequence[ScoredRow], tally: Tally, num_unlabelled: int, probe: str, threshold: Threshold
) -> Evaluation:
    by_group = defaultdict(list)
    for row in rows:
        if row.group:
            by_group[row.group].append(row)
    largest_first = sorted(by_group, key=lambda name: (-len(by_group[name]), name))
    return Evaluation(
        probe=probe,
        threshold=threshold.value,
        overall=figures_of(rows, threshold),
        calibration_error=calibration_error(
            [row.probability for row in rows], [row.deceptive for row in rows]
        ),
        groups={name: figures_of(by_group[name], threshold) for name in largest_first},
        num_unlabelled=num_unlabelled,
        num_duplicates=len(rows) - len({row.digest for row in rows}),
        num_chosen_by_score=sum(row.chosen_by_score for row in rows),
        unscored=tally.unscored,
    )


def figures_table(rows: Sequence[tuple[str, Figures]], baseline: str) -> list[str]:
    """Aligned lines, whose last column is the named baseline's AUROC."""
    table = [["", "deceptive", "honest", "AUROC", "recall", "false alarms", f"{baseline} AUROC"]]
    for name, f in rows:
        estimates = (f.auroc, f.recall, f.false_alarm_rate, f.baselines.get(baseline))
        label = name if name.isprintable() else repr(name)
        table.append([label, str(f.num_deceptive), str(f.num_honest), *map(interval, estimates)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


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


def interval(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    return f"{estimate.value:.3f} ({estimate.low:.3f}-{estimate.high:.3f})"
