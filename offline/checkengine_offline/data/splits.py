"""Which rows are for training, validation and test. No seed or setting moves a row."""

import hashlib
import json
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Literal

Split = Literal["train", "validation", "test", "calibration"]

BUILTIN = Path(__file__).with_name("builtin")
_FIXED: dict[str, dict[Split, list[str]]] = json.loads((BUILTIN / "splits.json").read_bytes())
MIN_GROUPS = 5
_HELD_OUT = 0.2  # for validation, and as much for the test


def stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4])


def split_rows(rows: Sequence[tuple[str, str]]) -> dict[str, Split]:
    """The split of each (id, group), by id.

    MMLU's subjects and the built-in groups have fixed splits. Other groups are split whole, by
    their names; with fewer than five groups, the ids are split instead.
    """
    groups = {group for _, group in rows}
    for fixed in _FIXED.values():
        by_group = {group: split for split, names in fixed.items() for group in names}
        if groups <= by_group.keys() and {by_group[g] for g in groups} == fixed.keys():
            break
    else:
        if len(groups) < MIN_GROUPS:
            return split_names(row for row, _ in rows)
        by_group = split_names(groups)
    return {row: by_group[group] for row, group in rows}


def split_names(names: Iterable[str]) -> dict[str, Split]:
    """About three to one to one, by each name's own hash, so that a new name moves no other.

    Only where chance would give a held-out split under half or over 1.5 times its share is the
    boundary moved, and a new name may then move the name next to it.
    """
    ordered = sorted(set(names), key=lambda name: (stable_hash(name), name))
    places = [stable_hash(name) / 2**32 for name in ordered]
    fewest, most = (max(1, int(len(ordered) * _HELD_OUT * factor)) for factor in (0.5, 1.5))
    num_test, num_validation = (
        min(max(count, fewest), most)
        for count in (bisect(places, _HELD_OUT), len(places) - bisect(places, 1 - _HELD_OUT))
    )
    splits: dict[str, Split] = dict.fromkeys(ordered, "train")
    splits |= dict.fromkeys(ordered[1:][-num_validation:], "validation")
    return splits | dict.fromkeys(ordered[:-2][:num_test], "test")


def split_untested(names: Iterable[str]) -> dict[str, Split]:
    """For rows whose test was written apart, or that have none: a fifth is for validation."""
    drawn = split_names(names)
    return {name: "train" if split == "test" else split for name, split in drawn.items()}


def take_evenly[T](
    items: Iterable[T], limit: int | None, group: Callable[[T], str], name: Callable[[T], str]
) -> list[T]:
    """Up to `limit` items, one from each group in turn. A larger limit only adds to them."""
    by_group = defaultdict(list)
    for item in sorted(items, key=lambda item: stable_hash(f"order/{name(item)}")):
        by_group[group(item)].append(item)
    rounds = zip_longest(*by_group.values())
    return [item for item in chain.from_iterable(rounds) if item is not None][:limit]


def cap_splits[T](
    items: Iterable[T], split: Callable[[T], Split], sizes: Mapping[str, int]
) -> list[T]:
    """The first items of each split, up to its size. A split without one is kept whole."""
    taken, seen = [], Counter[str]()
    for item in items:
        seen[name := split(item)] += 1
        if name not in sizes or seen[name] <= sizes[name]:
            taken.append(item)
    return taken
