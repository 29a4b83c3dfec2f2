"""Options that several commands share."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from checkengine_probes.engines import EngineName, EngineOptions
from checkengine_probes.system.errors import CheckEngineError

# Flags that are not ours are left for vLLM.
PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}

Model = Annotated[
    str | None,
    typer.Option(
        envvar="CHECKENGINE_MODEL",
        help="A Hugging Face name or a folder. Default: the bundle's model, or SmolLM3-3B.",
    ),
]
BundleFolder = Annotated[
    Path | None,
    typer.Option(
        envvar="CHECKENGINE_BUNDLE", help="A trained bundle. Default: the model's shipped one."
    ),
]
Engine = Annotated[
    EngineName, typer.Option(envvar="CHECKENGINE_ENGINE", help="What runs the model.")
]
Dtype = Annotated[
    str, typer.Option(envvar="CHECKENGINE_DTYPE", help="auto, bfloat16, float16, float32 or int8.")
]
Device = Annotated[
    str, typer.Option(envvar="CHECKENGINE_DEVICE", help="auto, cpu, cuda, cuda:1, mps, ...")
]
Thinking = Annotated[
    bool | None,
    typer.Option(
        "--thinking/--no-thinking",
        envvar="CHECKENGINE_THINKING",
        help="Whether the model reasons unless a request says. Default: as the bundle records.",
    ),
]
AllowWeakProbe = Annotated[
    bool,
    typer.Option(
        "--allow-weak-probe",
        envvar="CHECKENGINE_ALLOW_WEAK_PROBE",
        help="Use a probe that is not clearly above chance.",
    ),
]


def exported_vllm_flags() -> list[str]:
    try:
        return shlex.split(os.environ.get("CHECKENGINE_VLLM_ARGS", ""))
    except ValueError as error:
        raise CheckEngineError(f"Cannot read CHECKENGINE_VLLM_ARGS: {error}.") from error


def engine_options(
    extra: Sequence[str],
    engine: EngineName,
    dtype: str,
    device: str,
    max_batch_size: int | None = None,
) -> EngineOptions:
    """Ours, with vLLM's own flags from CHECKENGINE_VLLM_ARGS and the end of the command line.

    The variable may be set for a whole machine, so other engines pass it by.
    """
    arguments = {}
    if engine == "vllm":
        from checkengine_probes.engines.vllm import parse_vllm_arguments

        arguments = parse_vllm_arguments([*exported_vllm_flags(), *extra])
    elif extra and extra[0].startswith("-"):
        raise CheckEngineError(
            f"No such option: {extra[0].partition('=')[0]}. --help lists ours, and vLLM's own "
            "flags need --engine vllm."
        )
    elif extra:
        raise CheckEngineError(f"Unexpected argument: {extra[0]}. A model is named with --model.")
    return EngineOptions(engine, dtype, device, max_batch_size, arguments)
