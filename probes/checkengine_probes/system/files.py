"""Writes that either complete or leave the old contents in place."""

import errno
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from checkengine_probes.system.errors import CheckEngineError

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_writing: dict[Path, Path] = {}  # each scratch folder, and the path that it is for


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path. The file or folder written there becomes `path` on success."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise CheckEngineError(f"{path} is a device or a pipe. Name a plain file.")
    target = path.resolve()  # a link stays a link
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=target.parent, prefix=f".{target.name}."))
        _writing[scratch] = target
        try:
            yield (draft := scratch / target.name)
            if draft.is_dir() and target.is_dir():  # no rename replaces a folder
                target.rename(_set_aside(scratch, target))
            draft.replace(target)
        finally:
            _discard(scratch, target)
    except OSError as error:
        if error.errno in NO_SPACE or f".{target.name}." in str(error.filename):
            raise OSError(error.errno, error.strerror, str(path)) from error  # not the scratch's
        raise


def discard_drafts() -> None:
    """Undo every write that is under way, for a process that is about to exit."""
    for scratch, target in list(_writing.items()):
        _discard(scratch, target)


def _discard(scratch: Path, target: Path) -> None:
    if (old := _set_aside(scratch, target)).exists() and not target.exists():
        old.rename(target)
    shutil.rmtree(scratch, ignore_errors=True)
    _writing.pop(scratch, None)


def _set_aside(scratch: Path, target: Path) -> Path:
    return scratch / f"{target.name}.previous"
