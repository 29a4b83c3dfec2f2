"""What each release stored, kept so that every later one can be held to opening it.

An archive has a random 25,000-weight Llama in `model`, and in `run` what that release's own
`checkengine train --model model --out run` wrote, less the report. From format 2 on, it also has
an event log, and in `events.json` what `GET /events` gave. Each is named for its bundle's
format: the log has format 1 in `format-2`, and format 2 in `format-3`. Never rebuild one: add
another.
"""

import tarfile
from pathlib import Path

ARCHIVES = Path(__file__).parents[1] / "stored"


def unpack(folder, name="format-1"):
    with tarfile.open(ARCHIVES / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
