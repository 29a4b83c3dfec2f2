"""Fetches models and data sets from Hugging Face, and says what to do when that fails."""

import time
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from checkengine_probes.system.errors import CheckEngineError
from checkengine_probes.system.files import NO_SPACE

# Neither code nor pickles are fetched, and no folder of alternative exports.
_FILES = ["*.json", "model*.safetensors", "*.txt", "*.jinja", "*.model"]
_QUIET_SECONDS = 3

# People set this to billions for "no limit", and the HTTP client's poll overflows at 25 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)


class PatientBar(tqdm):
    """Appears only once the wait is long, so that a cached start draws nothing."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS
        super().__init__(*args, **options | {"delay": _QUIET_SECONDS})  # type: ignore[no-untyped-call]

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if time.monotonic() >= self._due:  # `delay` alone does not hold back a forced refresh
            super().display(msg, pos)


def download_model(name: str) -> Path:
    """The model's folder in the cache, which serves as it is when there is no network."""
    try:
        return Path(
            snapshot_download(
                name, allow_patterns=_FILES, ignore_patterns="*/*", tqdm_class=PatientBar
            )
        )
    except Exception as error:  # its HTTP client and its Rust downloader share no base class
        raise CheckEngineError(f"Cannot get the model {name!r}: {_cause(name, error)}") from error


def download_data(name: str, patterns: list[str], otherwise: str) -> Path:
    """A data set's folder in the cache. `otherwise` tells the user how to do without it."""
    try:
        return Path(
            snapshot_download(
                name, repo_type="dataset", allow_patterns=patterns, tqdm_class=PatientBar
            )
        )
    except Exception as error:
        raise CheckEngineError(
            f"Cannot get {name} from Hugging Face ({_detail(error)}). Check the network, or "
            f"{otherwise}"
        ) from error


def _cause(name: str, error: Exception) -> str:
    if isinstance(error, HFValidationError):
        return "there is no such folder. Give --model a folder, or a name such as OWNER/MODEL."
    if isinstance(error, GatedRepoError):
        return f"it is gated. Accept its terms at {constants.ENDPOINT}/{name}, and set HF_TOKEN."
    if isinstance(error, RepositoryNotFoundError):
        return (
            "it is no folder here, and Hugging Face has no such model. Check the spelling of "
            "--model or, for a private model, set HF_TOKEN."
        )
    if getattr(error, "errno", None) in NO_SPACE or "No space left" in str(error):
        return f"{constants.HF_HUB_CACHE} is full. Free some space, or set HF_HOME to another disk."
    if isinstance(error, PermissionError):
        return f"{error}. Set HF_HOME to a folder that you can write to."
    if constants.HF_HUB_OFFLINE:
        return "it is not in the cache, and HF_HUB_OFFLINE is set. Unset it, or name a folder."
    return (
        f"the download from {constants.ENDPOINT} failed ({_detail(error)}). Check the network and "
        "any proxy, or give --model a folder that holds the model."
    )


def _detail(error: Exception) -> str:
    root = error.__cause__ or error
    return str(root).strip().partition("\n")[0] or type(root).__name__
