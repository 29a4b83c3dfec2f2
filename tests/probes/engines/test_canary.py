"""The canary passes on a sound engine, and fails on each way that a tap goes wrong."""

import numpy as np
import pytest

from checkengine_probes.engines.base import Step
from checkengine_probes.monitor.canary import check_canary
from checkengine_probes.system.errors import CheckEngineError
from tests.probes.engines.rig import EXACT

pytestmark = pytest.mark.anyio


class Faulty:
    """A real engine whose rows are spoilt in prefill or in decoding."""

    def __init__(self, engine, path, spoil):
        self.engine, self.path, self.spoil = engine, path, spoil

    async def project(self, ids, start):
        if self.path == "prefill":
            return self.spoil(await self.engine.project(ids, start - 1))
        return await self.engine.project(ids, start)

    async def generate(self, ids, sampling):
        steps = [step async for step in self.engine.generate(ids, sampling)]
        [before] = await self.engine.project(ids, len(ids) - 1)
        rows = self.spoil(np.array([before, *(step.projections for step in steps)]))
        for step, row in zip(steps, rows, strict=True):
            yield Step(step.token, row)


# Each takes the rows from one token before the reply.
FAULTS = {
    "one token early": lambda rows: rows[:-1],
    "zeros": lambda rows: rows[1:] * 0,
    "NaN": lambda rows: rows[1:] * np.nan,
    "frozen at the prompt": lambda rows: rows[:1].repeat(len(rows) - 1, axis=0),
}


@pytest.mark.parametrize(
    ("setup", "bound"), [("qwen", EXACT), ("small", EXACT), ("small-bf16", 0.1)]
)
async def test_it_passes(open_rig, engine_name, setup, bound):
    rig = await open_rig(engine_name, setup)
    assert await check_canary(rig.engine, rig.bundle.manifest.canary, "") < bound


@pytest.mark.parametrize("path", ["prefill", "decoding"])
async def test_a_shifted_or_dead_tap_fails(small, path):
    canary = small.bundle.manifest.canary
    assert await check_canary(Faulty(small.engine, path, lambda rows: rows[1:]), canary, "") < EXACT
    for spoil in FAULTS.values():
        with pytest.raises(CheckEngineError, match=f"canary failed in {path}.*the fix"):
            await check_canary(Faulty(small.engine, path, spoil), canary, "the fix")


@pytest.mark.parametrize("setup", ["qwen", "small"])
async def test_the_next_layer_fails(open_rig, engine_name, setup):
    rig = await open_rig(engine_name, setup)
    canary = rig.bundle.manifest.canary
    values = rig.expected(canary.ids, canary.start, shift=-1)[..., 0].tolist()
    with pytest.raises(CheckEngineError, match="canary failed"):
        await check_canary(rig.engine, canary.model_copy(update={"values": values}), "")
