"""The production engine: vLLM with a tap. Importing this package does not import vLLM."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from checkengine_probes.engines.vllm.environment import ALWAYS, set_defaults
from checkengine_probes.system.errors import CheckEngineError

if TYPE_CHECKING:
    from checkengine_probes.engines import EngineOptions
    from checkengine_probes.engines.base import Engine, Tap
    from checkengine_probes.engines.vllm.engine import VllmEngine
    from checkengine_probes.model.checkpoint import Checkpoint

VLLM_VERSION = "0.32.0"


def parse_vllm_arguments(argv: Sequence[str]) -> dict[str, Any]:
    """vLLM's own command-line flags, as `EngineOptions.arguments`. Only given flags appear."""
    if not argv:
        return {}
    import_vllm()
    from checkengine_probes.engines.vllm.settings import parse_flags

    return parse_flags(list(argv))


async def open_vllm(checkpoint: Checkpoint, tap: Tap | None, options: EngineOptions) -> Engine:
    def load() -> tuple[type[VllmEngine], Any]:
        import_vllm()
        from checkengine_probes.engines.vllm.engine import VllmEngine
        from checkengine_probes.engines.vllm.settings import engine_arguments

        return VllmEngine, engine_arguments(options)

    engine_class, arguments = await asyncio.to_thread(load)  # importing vLLM takes seconds
    return await engine_class.start(checkpoint, tap, arguments)


def import_vllm() -> None:
    """Call it before importing any module of this package that imports vLLM."""
    set_defaults(ALWAYS)
    fix = f"Install it with: pip install vllm=={VLLM_VERSION}"
    try:
        import vllm
    except ImportError as error:
        raise CheckEngineError(f"vLLM cannot be imported ({error}). {fix}") from error
    if vllm.__version__.partition("+")[0] != VLLM_VERSION:
        raise CheckEngineError(
            f"vLLM {vllm.__version__} is installed, and the tap relies on the internals of "
            f"{VLLM_VERSION}. {fix}"
        )
