"""Runs explanations one at a time, beside generation."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from checkengine_probes.chat.render import Message, Tool
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.probe import saliency
from checkengine_service.http.errors import ApiError, try_later

MAX_EXPLAINING = 4  # one at work and the rest waiting
_NO_GRADIENTS = "vLLM gives no gradients. Save the transcript and run: checkengine explain FILE"


class Explainer:
    def __init__(self) -> None:
        self.num_pending = 0
        # One thread, so that a client who leaves cannot start a second backward pass.
        self._thread = ThreadPoolExecutor(1, "explain")

    async def explain(
        self, monitor: Monitor, messages: Sequence[Message], tools: Sequence[Tool] | None
    ) -> saliency.Explanation:
        if (model := monitor.engine.differentiable_model) is None:
            raise ApiError(501, _NO_GRADIENTS, code="needs_transformers")
        if self.num_pending >= MAX_EXPLAINING:
            raise try_later(429, f"{MAX_EXPLAINING} explanations are under way.", "queue_full")
        arguments = model, monitor.chat, monitor.bundle, messages, tools
        self.num_pending += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(saliency.explain, *arguments))
        finally:
            self.num_pending -= 1

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)
