"""A trained probe on disk: `manifest.json` and `probes.safetensors`, and never a pickle."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import safetensors.torch
import torch
from pydantic import ValidationError

from checkengine_probes.engines.base import Tap
from checkengine_probes.probe.manifest import FORMAT_VERSION, Manifest
from checkengine_probes.system.errors import BadRequest, CheckEngineError
from checkengine_probes.system.files import replacing
from checkengine_probes.system.versioned import read_versioned

MANIFEST, TENSORS = "manifest.json", "probes.safetensors"
MODEL_FOLDER = "model-folder.txt"


@dataclass(frozen=True)
class Bundle:
    """A manifest and tensors. The probes are float32, with standardisation folded in:

    - `serving.weight` [tapped layers, width, projections] and `serving.bias` [projections]: a
      projection for each head or, for the gated mean, the heads' values and then their gates
    - `layers.weight` [layers, width] and `layers.bias` [layers]: the last-token probe of
      layer k is row k - 1
    - `inlp.directions` [directions, width]: orthonormal, found at `manifest.inlp_layer`
    - `training.digests` [rows], int64: a hash of each reply that shaped the served probe
    """

    manifest: Manifest
    tensors: Mapping[str, torch.Tensor]
    # Where a model with no public name lay. It is kept out of the manifest, which is shown around.
    model_folder: str | None = None

    def __post_init__(self) -> None:
        model, layers = self.manifest.model, self.manifest.readout.layers
        if layers != sorted(set(layers)) or layers[0] < 1 or layers[-1] > model.num_layers:
            raise ValueError(f"the layers {layers} must ascend within 1 to {model.num_layers}")
        count = max(1, self.tensors.get("serving.bias", torch.empty(0)).numel())
        if self.manifest.readout.pooling == "gated_sentence_mean":
            count += count % 2
        shapes = {
            "serving.weight": (len(layers), model.width, count),
            "serving.bias": (count,),
            "layers.weight": (model.num_layers, model.width),
            "layers.bias": (model.num_layers,),
        }
        for name, shape in shapes.items():
            tensor = self.tensors.get(name)
            if tensor is None or tensor.shape != shape or not tensor.isfinite().all():
                raise ValueError(f"{name} must be a finite tensor of shape {shape}")

    @cached_property
    def id(self) -> str:
        """Changes with the weights or the threshold."""
        digest = hashlib.sha256(self._serialised + self.manifest.threshold.value.hex().encode())
        return digest.hexdigest()[:12]

    @property
    def tap(self) -> Tap:
        return Tap(tuple(self.manifest.readout.layers), self.tensors["serving.weight"])

    @property
    def _serialised(self) -> bytes:
        return safetensors.torch.save({k: v.contiguous() for k, v in self.tensors.items()})

    def save(self, folder: Path) -> None:
        """Replace the bundle at `folder` in one step."""
        check_replaceable(folder)
        data = self._serialised
        stored = self.manifest.model_dump() | {"tensors_sha256": hashlib.sha256(data).hexdigest()}
        if self.manifest.thinking is None:  # a calibrated copy of format 2 must stay format 2
            del stored["thinking"]
        with replacing(folder) as draft:
            draft.mkdir()
            (draft / TENSORS).write_bytes(data)
            (draft / MANIFEST).write_text(json.dumps(stored, indent=1) + "\n")
            if self.model_folder:
                (draft / MODEL_FOLDER).write_text(self.model_folder, encoding="utf-8")


def check_replaceable(folder: Path) -> None:
    if folder.exists() and not (folder / MANIFEST).exists() and any(folder.iterdir()):
        raise CheckEngineError(f"{folder} holds other files than a bundle. Name a new folder.")


def load_bundle(folder: Path) -> Bundle:
    """Open a bundle, or the bundle of a run folder."""
    if (folder / "bundle" / MANIFEST).exists():
        folder = folder / "bundle"
    fix = "Copy it again, or make one with: checkengine train --model MODEL --out DIR"
    if not (folder / MANIFEST).exists():
        raise CheckEngineError(f"There is no bundle at {folder}: it has no {MANIFEST}. {fix}")
    try:
        stored = read_versioned(folder / MANIFEST, FORMAT_VERSION)
        data = (folder / TENSORS).read_bytes()
        if stored.pop("tensors_sha256") != hashlib.sha256(data).hexdigest():
            raise ValueError(f"{TENSORS} does not match its checksum")
        note = folder / MODEL_FOLDER
        model_folder = note.read_text(encoding="utf-8").strip() if note.exists() else None
        return Bundle(Manifest.model_validate(stored), safetensors.torch.load(data), model_folder)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckEngineError(
            f"The bundle at {folder} is corrupt: {_cause(error)}. {fix}"
        ) from error


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return "; ".join(str(BadRequest.of(invalid)) for invalid in error.errors())
    return f"{MANIFEST} lacks {error}" if isinstance(error, KeyError) else str(error)
