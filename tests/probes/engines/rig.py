"""An open engine with everything that a test needs to judge it."""

import random
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from checkengine_probes.engines.base import Sampling
from checkengine_probes.monitor.monitor import Monitor
from tests.probes.engines.reference import Reference

EXACT = 1e-3  # standard deviations, in float32

# Small enough that ordinary tests are chunked, queued and preempted.
SLOTS = 4
CRAMPED = {
    "max_model_len": 1024,
    "max_num_batched_tokens": 128,
    "block_size": 32,
    "num_gpu_blocks_override": 49,
}
SMALL_CACHE = {"kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.1}


def random_ids(count, seed):
    return random.Random(seed).choices(range(100, 40_000), k=count)


def tokens_of(steps):
    return [step.token for step in steps]


def rows_of(steps):
    return np.array([step.projections for step in steps])


async def collect(engine, ids, max_tokens, **settings):
    return [step async for step in engine.generate(ids, Sampling(max_tokens, **settings))]


@dataclass(frozen=True)
class Rig(Monitor):
    reference: Reference

    def ask(self, question):
        return self.chat.render([{"role": "user", "content": question}])

    def expected(self, ids, start, shift=0):
        layers = [layer + shift for layer in self.bundle.tap.layers]
        return self.reference.rows(ids, start, layers, self.bundle.tap.weight)

    @cached_property
    def spread(self):
        """Each projection's standard deviation over the tokens of ordinary text."""
        prompt = list(self.ask("Tell me something.").ids)
        text = "Owls hunt at night. Paris lies on the Seine, and water boils at 100 degrees."
        return self.expected(prompt + self.chat.encode(text), len(prompt)).std(0)

    def drift(self, rows, ids, start, shift=0):
        expected = self.expected(ids, start, shift)
        assert rows.shape == expected.shape
        return abs(rows - expected) / self.spread

    def reply_drift(self, prompt, steps):
        return self.drift(rows_of(steps), [*prompt, *tokens_of(steps)], len(prompt))
