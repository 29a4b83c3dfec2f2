"""Reads the model-written files that ship in `builtin/`."""

import json
from typing import Any

from checkengine_offline.data.splits import BUILTIN, take_evenly


def builtin_rows(name: str, group: str) -> list[dict[str, Any]]:
    """A file's rows, from each of its groups in turn, each given an `id` and a `group`."""
    lines = (BUILTIN / f"{name}.jsonl").read_bytes().splitlines()
    rows = [json.loads(line) | {"id": f"{name}/{index}"} for index, line in enumerate(lines)]
    rows = [row | {"group": row[group]} for row in rows]
    return take_evenly(rows, None, lambda row: row["group"], lambda row: row["id"])
