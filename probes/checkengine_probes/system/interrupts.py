"""Ends a command at once on Ctrl-C or SIGTERM, leaving nothing half-written.

An exception would have to wait for whichever thread is downloading, loading or computing.
"""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from checkengine_probes.system.files import discard_drafts


def stop_on_signals(advice: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # a script's background job ignores Ctrl-C
            signal.signal(number, lambda received, _: stop_now(received, advice))


def stop_now(signal_number: int, advice: str) -> NoReturn:
    try:
        discard_drafts()
        _discard_downloads()
        with suppress(OSError, RuntimeError):  # a closed pipe, or a write that was interrupted
            sys.stdout.flush()
        os.write(2, f"\nStopped. {advice}\n".encode())
    finally:
        os._exit(128 + signal_number)


def _discard_downloads() -> None:
    """Hugging Face never resumes a partial file, so it would only hold gigabytes of the cache."""
    import psutil

    for file in psutil.Process().open_files():
        if file.path.endswith(".incomplete") and Path(file.path).parent.name == "blobs":
            Path(file.path).unlink(missing_ok=True)
