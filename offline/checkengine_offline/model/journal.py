"""A stage's results, one line each, filed under a hash of everything that produced them.

That is all there is to resuming: finished work is found again, and a changed setting changes
the hashes of exactly the work that it affects.
"""

import hashlib
import json
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from checkengine_probes.system.errors import CheckEngineError

Entry = dict[str, Any]


def key_of(*inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:20]


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: dict[str, Entry] = {}
        self._last_write = time.monotonic()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n"):  # the process died while writing it
                    file.truncate(file.tell() - len(line))
                    break
                try:
                    entry = json.loads(line)
                    self._entries[entry["key"]] = entry
                except (ValueError, KeyError, TypeError) as error:
                    raise CheckEngineError(
                        f"{path}, line {number} is damaged. Delete that line to redo its row."
                    ) from error

    async def remember(
        self, row: str, inputs: object, work: Callable[[], Awaitable[Entry]]
    ) -> Entry:
        """The stored result of `work` for this row and these inputs, running it if there is none.

        Its `seconds` is the time since the entry before, so that concurrent rows sum to the wall.
        """
        key = key_of(row, inputs)
        if key not in self._entries:
            result = await work()
            previous, self._last_write = self._last_write, time.monotonic()
            seconds = round(self._last_write - previous, 3)
            self._entries[key] = {"row": row, "key": key, **result, "seconds": seconds}
            self._append(self._entries[key])
        return self._entries[key]

    def _append(self, entry: Entry) -> None:
        size = self._path.stat().st_size
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry, separators=(",", ":")) + "\n")
        except OSError as error:  # a full disk takes part of a line, which would spoil the next
            os.truncate(self._path, size)
            raise OSError(error.errno, error.strerror, str(self._path)) from error
