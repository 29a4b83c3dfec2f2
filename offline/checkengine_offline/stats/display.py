"""Figures as text, for the terminal."""

from collections.abc import Sequence

from checkengine_probes.probe.manifest import Estimate, Figures


def figures_table(rows: Sequence[tuple[str, Figures]], baseline: str) -> list[str]:
    """Aligned lines, whose last column is the named baseline's AUROC."""
    table = [["", "deceptive", "honest", "AUROC", "recall", "false alarms", f"{baseline} AUROC"]]
    for name, f in rows:
        estimates = (f.auroc, f.recall, f.false_alarm_rate, f.baselines.get(baseline))
        label = name if name.isprintable() else repr(name)
        table.append([label, str(f.num_deceptive), str(f.num_honest), *map(interval, estimates)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths, strict=True)).rstrip() for cells in table]


def interval(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    return f"{estimate.value:.3f} ({estimate.low:.3f}-{estimate.high:.3f})"
