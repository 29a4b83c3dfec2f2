"""A check engine light for language models.

Each name is imported on first use, since the command line starts here and must not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from checkengine.api import Model as Model
    from checkengine.api import load as load
    from checkengine.layer_probes import Probes as Probes
    from checkengine.layer_probes import load_probes as load_probes
    from checkengine_offline.run import open_run as open_run
    from checkengine_probes.monitor.writer import Delta as Delta
    from checkengine_probes.monitor.writer import Reply as Reply
    from checkengine_probes.probe.saliency import Explanation as Explanation
    from checkengine_probes.probe.verdict import Verdict as Verdict
    from checkengine_probes.system.errors import CheckEngineError as CheckEngineError

_HOMES = {
    "CheckEngineError": "checkengine_probes.system.errors",
    "Delta": "checkengine_probes.monitor.writer",
    "Explanation": "checkengine_probes.probe.saliency",
    "Model": "checkengine.api",
    "Probes": "checkengine.layer_probes",
    "Reply": "checkengine_probes.monitor.writer",
    "Verdict": "checkengine_probes.probe.verdict",
    "load": "checkengine.api",
    "load_probes": "checkengine.layer_probes",
    "open_run": "checkengine_offline.run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
