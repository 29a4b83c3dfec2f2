"""A bundle's probe for each layer, as NumPy arrays, with no model loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from checkengine_probes import DEFAULT_MODEL
from checkengine_probes.model.residuals import Rows
from checkengine_probes.monitor.startup import shipped_bundles
from checkengine_probes.probe.bundle import Bundle, load_bundle
from checkengine_probes.probe.manifest import Estimate, Manifest
from checkengine_probes.system.errors import CheckEngineError


@dataclass(frozen=True)
class LayerProbe:
    """`sigmoid(weight @ residual + bias)` at the answer's last token; high means deceptive."""

    weight: Rows  # [width], for the raw residual stream
    bias: float
    accuracy: Estimate  # on test rows


@dataclass(frozen=True)
class Probes:
    layers: Mapping[int, LayerProbe]  # from 1: layer k is the stream after k blocks
    inlp_directions: Rows  # [directions, width], orthonormal; no rows if the run found none
    inlp_layer: int | None
    manifest: Manifest


def load_probes(bundle: str | Path | None = None) -> Probes:
    """A bundle's probes, by default those shipped for the default model. No model is loaded."""
    opened = load_bundle(Path(bundle).expanduser()) if bundle else _default_bundle()
    manifest, tensors = opened.manifest, opened.tensors
    weights, biases = tensors["layers.weight"].numpy(), tensors["layers.bias"].tolist()
    probes = map(LayerProbe, weights, biases, manifest.layer_accuracy, strict=True)
    directions = tensors.get("inlp.directions", tensors["layers.weight"][:0]).numpy()
    return Probes(dict(enumerate(probes, start=1)), directions, manifest.inlp_layer, manifest)


def _default_bundle() -> Bundle:
    for bundle in shipped_bundles():
        if bundle.manifest.model.name == DEFAULT_MODEL:
            return bundle
    raise CheckEngineError(f"No probe is shipped for {DEFAULT_MODEL}. Name a bundle's folder.")
