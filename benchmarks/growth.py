"""What a job costs at its usual size and at ten times it."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import Row

Arguments = Callable[[Path, int], list[object]]  # given an empty folder for the input, and a size

FACTOR = 10
FLAT = 1.5  # the most that counts as no growth

_LOOK_SECONDS = 0.01


class Cost(NamedTuple):
    seconds: float
    peak_mb: float


def cost_of(work: Callable[[], object], pid: int) -> Cost:
    """The time that `work` takes, and the most memory that the process held meanwhile.

    It is sampled, since the system's own peak for a child starts at its parent's.
    """

    def timed() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    process, peak, done = psutil.Process(pid), 0, False
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(timed)
        while not done:
            done = bool(wait([running], _LOOK_SECONDS).done)
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
    return Cost(running.result(), peak / 1e6)


def command_cost(arguments: Arguments, size: int, python: str = sys.executable) -> Cost:
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        command = [python, "-m", "checkengine", *map(str, arguments(Path(folder), size))]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=log) as child:
            cost = cost_of(child.wait, child.pid)
        if child.returncode:
            log.seek(0)
            raise RuntimeError(f"checkengine {command[3]} failed: {log.read()}")
    return cost


def growth_rows(
    work: str,
    size: int,
    counted: str,
    costs: Sequence[Sequence[Cost]],
    model: str | None,
    *,
    time_grows: bool = True,
    memory_grows: bool = False,
) -> list[Row]:
    """`costs` are those at `size`, then those at ten times it. A ratio is the growth."""
    usual, large = costs
    name, against = f"{work}, {size * FACTOR:,} {counted}", f"{size:,} {counted}"
    unit, per_second = ("ms", 1000) if usual[0].seconds < 0.5 else ("s", 1)
    return [
        Row(
            f"{name}: time",
            unit,
            [cost.seconds * per_second for cost in large],
            model,
            against,
            [cost.seconds * per_second for cost in usual],
            at_most=FACTOR if time_grows else FLAT,
        ),
        Row(
            f"{name}: peak memory",
            "MB",
            [cost.peak_mb for cost in large],
            model,
            against,
            [cost.peak_mb for cost in usual],
            at_most=FACTOR if memory_grows else FLAT,
        ),
    ]
