"""What tests need from outside the repository. It may be missing anywhere but in CI."""

import os
import shutil
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"
QUIET_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


def require(available, reason):
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared_path(relative):
    require((SHARED / relative).exists(), f"needs ../shared/{relative}")
    return SHARED / relative


def program(name):
    require(shutil.which(name), f"needs {name} on the PATH")
    return shutil.which(name)
