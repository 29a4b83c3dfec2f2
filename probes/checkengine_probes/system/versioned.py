"""Reads the JSON files that users keep, each of which says what format it is in."""

import json
from pathlib import Path
from typing import Any

from checkengine_probes.system.errors import CheckEngineError


def read_versioned(file: Path, newest: int) -> dict[str, Any]:
    """The file's object, unless a later release wrote it. `ValueError` says how it is damaged."""
    try:
        stored = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file.name} is not JSON ({error})") from error
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
        raise ValueError(f"{file.name} has no format_version number")
    if stored["format_version"] > newest:
        raise CheckEngineError(
            f"{file} has format {stored['format_version']}, newer than this release's {newest}. "
            "Upgrade checkengine, from the clone, wheel or git URL that you installed it from."
        )
    return stored
