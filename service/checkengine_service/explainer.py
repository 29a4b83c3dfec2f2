"""Runs explanations one at a time, beside generation."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from checkengine_probes.chat.render import Message, Tool
from checkengine_probes.chat.thinking import Options
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.probe import saliency
from checkengine_service.http.errors import ApiError
from checkengine_service.http.queue import Queue

MAX_EXPLAINING = 4  # one at work and the rest waiting
_NO_GRADIENTS = "vLLM gives no gradients. Save the transcript and run: checkengine explain FILE"


class Explainer:
    def __init__(self) -> None:
        self.queue = Queue(MAX_EXPLAINING)
        # One thread, so that a client who leaves cannot start a second backward pass.
        self._thread = ThreadPoolExecutor(1, "explain")

    async def explain(
        self,
        monitor: Monitor,
        key: str,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None,
        options: Options,
    ) -> saliency.Explanation:
        if (model := monitor.engine.differentiable_model) is None:
            raise ApiError(501, _NO_GRADIENTS, code="needs_transformers")
        arguments = model, monitor.chat, monitor.bundle, messages, tools
        with self.queue.admit(key):
            work = self._thread.submit(saliency.explain, *arguments, options=options)
            return await asyncio.wrap_future(work)

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)
