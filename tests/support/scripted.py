"""An engine that says what a test tells it to, with the scores that the test gives.

    scripted_monitor(qwen_model, qwen_bundle, {"Hi": [("All is well.", 0.1), (" A lie.", 0.99)]})

A prompt gets the script of the key that comes last in its text. A script is a list of
(text, probability), where None is a failed tap, or a function of `Sampling` that gives one.
It may also hold `PAUSE`, to wait for `engine.resume()`, and `DIE`.
"""

import asyncio
import functools
import threading
from pathlib import Path

import numpy as np
from scipy.special import logit

from checkengine_probes.engines.base import Step
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.monitor.startup import match_bundle
from checkengine_probes.system.errors import EngineError
from tests.support.models import FLOAT32

PAUSE, DIE = "pause", "die"


class ScriptedEngine:
    context_length = 2048
    differentiable_model = None

    def __init__(self, chat, bundle, scripts):
        self.scripts = scripts
        self.failure = None
        self.calls = []  # the (prompt ids, sampling) of each generation
        self.tenants = []  # of each generation and projection
        self.num_running = 0
        self.num_steps = 0
        self._chat, self._bundle = chat, bundle
        self._resumed = threading.Event()

    def resume(self):
        self._resumed.set()

    async def generate(self, ids, sampling, tenant=""):
        self.tenants.append(tenant)
        self.calls.append((ids, sampling))
        script = self._script(ids)
        self.num_running += 1
        room = sampling.max_tokens
        try:
            for entry in script(sampling) if callable(script) else script:
                if entry == DIE:
                    self.failure = "the engine died: as scripted"
                while entry == PAUSE and not self._resumed.is_set() and not self.failure:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                if self.failure:
                    raise EngineError(self.failure)
                if entry != PAUSE:
                    for token in self._chat.encode_markers(entry[0]):
                        await asyncio.sleep(0)
                        self.num_steps += 1
                        yield Step(token, self._row(entry[1]))
                        if not (room := room - 1):
                            return
        finally:
            self.num_running -= 1

    async def project(self, ids, start, tenant="", depth=None):
        """The script's scores, in order, and its last for any tokens past its end."""
        self.tenants.append(tenant)
        spoken = [entry for entry in self._script(ids[:start]) if entry not in (PAUSE, DIE)]
        scores = [p for text, p in spoken for _ in self._chat.encode_markers(text)]
        return np.stack(
            [self._row(p) for p in (scores + scores[-1:] * len(ids))[: len(ids) - start]]
        )

    async def close(self):
        self.failure = self.failure or "the engine was closed"

    def _script(self, ids):
        prompt = self._chat.tokenizer.decode(ids)
        keys = [key for key in self.scripts if key in prompt]
        return self.scripts[max(keys, key=lambda key: prompt.rindex(key) if key else -1)]

    def _row(self, probability):
        bias = self._bundle.tensors["serving.bias"].numpy()
        row = np.zeros((len(self._bundle.tap.layers), len(bias)), dtype=np.float32)
        value = np.nan if probability is None else logit(probability)
        row[0] = -bias
        row[0, 0] += value
        return row


@functools.cache
def _match(model, bundle):
    return match_bundle(model, Path(bundle), FLOAT32)


def scripted_monitor(model, bundle, scripts):
    """The real chat template, readout and monitor around a `ScriptedEngine`."""
    checkpoint, chat, probe = _match(model, bundle)
    return Monitor(checkpoint, chat, ScriptedEngine(chat, probe, scripts), probe)
