"""How much memory is left, and how running out of it looks."""

import errno
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which version 2 leaves unnamed: the limit's file, and what cannot be reclaimed.
_ACCOUNTS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
_REFUSALS = re.compile(r"out of memory|allocate memory|bad_alloc|not enough memory", re.IGNORECASE)


def available_bytes() -> int:
    """What this process can still take, within its container's limit too."""
    return min([int(psutil.virtual_memory().available), *_left_in_cgroups()])


def most_bytes() -> int:
    """The size past which an allocation plainly cannot be backed."""
    # Only Linux counts all that it could free, and other systems add swap as they need it.
    held = available_bytes() if sys.platform == "linux" else psutil.virtual_memory().total
    return int(held + psutil.swap_memory().free)


def is_out_of_memory(error: BaseException) -> bool:
    """Only on CUDA does torch raise a class of its own. Elsewhere the words tell."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    worded = isinstance(error, RuntimeError) and _REFUSALS.search(str(error)) is not None
    return worded or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def _left_in_cgroups() -> Iterator[int]:
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _ACCOUNTS:
            continue
        (limit, used), group = _ACCOUNTS[controller], Path(name.lstrip("/"))
        # Any ancestor may set the limit, and a container sees its own group as the root.
        for folder in (_CGROUPS / controller / above for above in (group, *group.parents)):
            with suppress(OSError, ValueError, KeyError):  # not mounted, or the limit is "max"
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(0, int((folder / limit).read_text()) - int(usage[used]))
