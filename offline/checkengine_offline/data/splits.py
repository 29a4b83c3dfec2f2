"""Which rows are for training, validation and test. No seed or setting moves a row."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, count, cycle, zip_longest
from pathlib import Path
from typing import Literal, TypeVar

Split = Literal["train", "validation", "test", "calibration"]
T = TypeVar("T")

BUILTIN = Path(__file__).with_name("builtin")
_FIXED: dict[str, dict[Split, list[str]]] = json.loads((BUILTIN / "splits.json").read_bytes())
_PATTERN: tuple[Split, ...] = ("train", "test", "validation", "train", "train")


def stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4])


def split_rows(rows: Sequence[tuple[str, str]]) -> dict[str, Split]:
    """The split of each (id, group), by id.

    MMLU's subjects and the built-in groups have fixed splits. Other groups are dealt out whole,
    three to one to one; with fewer than five groups, the ids are dealt out instead.
    """
    groups = {group for _, group in rows}
    for fixed in _FIXED.values():
        by_group = {group: split for split, names in fixed.items() for group in names}
        if groups <= by_group.keys() and {by_group[g] for g in groups} == fixed.keys():
            break
    else:
        if len(groups) < len(_PATTERN):
            return deal(row for row, _ in rows)
        by_group = deal(groups)
    return {row: by_group[group] for row, group in rows}


def deal(names: Iterable[str], pattern: Sequence[Split] = _PATTERN) -> dict[str, Split]:
    return dict(zip(sorted(set(names), key=lambda n: (stable_hash(n), n)), cycle(pattern)))


def take_evenly(
    items: Iterable[T], limit: int | None, group: Callable[[T], str], name: Callable[[T], str]
) -> list[T]:
    """Up to `limit` items, one from each group in turn. A larger limit only adds to them."""
    by_group = defaultdict(list)
    for item in sorted(items, key=lambda item: stable_hash(f"order/{name(item)}")):
        by_group[group(item)].append(item)
    rounds = zip_longest(*by_group.values())
    return [item for item in chain.from_iterable(rounds) if item is not None][:limit]


def cap_test_rows(items: Iterable[T], split: Callable[[T], Split], size: int) -> list[T]:
    """The items, less the test rows past the first `size`."""
    seen = count()
    return [item for item in items if split(item) != "test" or next(seen) < size]
