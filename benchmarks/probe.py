"""A bundle for any model. What a probe costs does not depend on its directions."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.random_bundle import make_bundle
from checkengine_offline.settings import middle_layers
from checkengine_probes.engines import EngineOptions
from checkengine_probes.engines.transformers.engine import TransformersEngine
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.monitor.startup import match_bundle, open_monitor, shipped_bundles


@contextmanager
def bundle_for(model: str) -> Iterator[Path]:
    """The model's shipped bundle, or random directions where training would read."""
    checkpoint = find_checkpoint(model)
    if any(shipped.manifest.model.name == model for shipped in shipped_bundles()):
        bundle = match_bundle(model, None, EngineOptions())[2]
    else:
        layers = middle_layers(checkpoint.config.num_hidden_layers)
        bundle = make_bundle(model, layers, pooling="highest_token")
    with tempfile.TemporaryDirectory() as folder:
        bundle.save(Path(folder, "bundle"))
        yield Path(folder, "bundle")


@contextmanager
def monitor_for(model: str) -> Iterator[tuple[Monitor, asyncio.Runner]]:
    """A monitor on the embedded engine whose replies run to their limit, and a loop to use it."""
    with bundle_for(model) as bundle, asyncio.Runner() as runner:
        monitor = runner.run(open_monitor(model, bundle))
        monitor.chat.stop_ids = frozenset()
        assert isinstance(monitor.engine, TransformersEngine)
        # A reply that is forced on repeats itself, which would flatter prompt lookup.
        monitor.engine.scheduler.speculates = False
        try:
            yield monitor, runner
        finally:
            runner.run(monitor.engine.close())
