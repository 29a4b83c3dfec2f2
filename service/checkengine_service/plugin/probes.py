"""Lets several probes read through one tap: the base model's, and one for each LoRA adapter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from checkengine_probes.engines.base import Tap
from checkengine_probes.model.residuals import Rows
from checkengine_probes.monitor.startup import check_strength
from checkengine_probes.probe.bundle import Bundle, load_bundle
from checkengine_probes.system.errors import CheckEngineError
from checkengine_service.recorder import Recorder

if TYPE_CHECKING:
    from checkengine_probes.engines.vllm.engine import VllmEngine


@dataclass(frozen=True)
class Probe:
    bundle: Bundle
    engine: VllmEngine  # a view that gives this bundle's rows
    recorder: Recorder
    fits: bool = True  # False for the base model's probe, standing in for an adapter without one


class Probes:
    """Filled once the canaries have passed, which is before any request."""

    base: Probe

    def __init__(self) -> None:
        self.adapters: dict[str, Probe] = {}

    def of(self, adapter: str | None) -> Probe:
        if adapter is None:
            return self.base
        if probe := self.adapters.get(adapter):
            return probe
        return replace(self.base, recorder=replace(self.base.recorder, model=adapter), fits=False)


def load_adapter_bundle(name: str, folder: Path, base: Bundle, allow_weak_probe: bool) -> Bundle:
    """It was trained on merged weights, so no fingerprint can match it. Its canary must."""
    bundle = load_bundle(folder)
    shared = {"num_layers", "width", "chat_template_sha256"}
    ours, theirs = (each.manifest.model.model_dump(include=shared) for each in (base, bundle))
    if ours != theirs:
        raise CheckEngineError(
            f"The bundle for the adapter {name} was trained on {bundle.manifest.model.name}, which "
            f"has another shape or chat template than the base model. {how_to_train_adapter(name)}"
        )
    check_strength(bundle, allow_weak_probe)
    return bundle


def how_to_train_adapter(name: str) -> str:
    return f"Merge {name} into a copy of the base model, and run checkengine train on that folder."


def join_taps(taps: Sequence[Tap]) -> tuple[Tap, list[Callable[[Rows], Rows]]]:
    """One tap that reads for them all, and for each a function that picks its part of the rows."""
    if len(taps) == 1:
        return taps[0], [lambda rows: rows]
    layers = sorted({layer for tap in taps for layer in tap.layers})
    blocks, picks, start = [], [], 0
    for tap in taps:
        assert tap.weight is not None
        places = [layers.index(layer) for layer in tap.layers]
        block = torch.zeros(len(layers), *tap.weight.shape[1:])
        block[places] = tap.weight
        blocks.append(block)
        picks.append(_picker(places, slice(start, start + block.shape[-1])))
        start += block.shape[-1]
    return Tap(tuple(layers), torch.cat(blocks, dim=-1)), picks


def _picker(places: list[int], columns: slice) -> Callable[[Rows], Rows]:
    return lambda rows: rows[:, places, columns]
