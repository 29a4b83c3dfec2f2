import itertools
from contextlib import ExitStack

import pytest

from checkengine_probes.probe.bundle import load_bundle
from checkengine_service.settings.operations import OperationsSettings
from tests.support.replica import Replica
from tests.support.scripted import scripted_monitor
from tests.support.serving import serve_in_thread


@pytest.fixture(scope="package")
def real(qwen_bundle):
    """The tiny random model on the embedded engine, with default settings."""
    with serve_in_thread(qwen_bundle, served_model_name="tiny") as served:
        yield served


@pytest.fixture
def scripted(request):
    """Starts a service whose model follows the given scripts."""
    with ExitStack() as stack:

        def start(scripts, family="qwen", **settings):
            parts = (request.getfixturevalue(f"{family}_{part}") for part in ("model", "bundle"))
            monitor = scripted_monitor(*parts, scripts)
            served = serve_in_thread(monitor, **{"served_model_name": "tiny"} | settings)
            return stack.enter_context(served), monitor.engine

        yield start


@pytest.fixture
async def replica(qwen_bundle, tmp_path):
    """Starts a replica with the given settings, by default on a log of its own."""
    started, numbers = [], itertools.count()

    async def start(model="tiny", **settings):
        settings.setdefault("event_log", tmp_path / f"{next(numbers)}.db")
        started.append(Replica(OperationsSettings(**settings)))
        started[-1].operations.start(load_bundle(qwen_bundle), model)
        return started[-1]

    yield start
    for each in started:
        await each.operations.close()
