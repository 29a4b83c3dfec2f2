"""A monitored model for scripts and notebooks, with no server and no `await`."""

import asyncio
import threading
import weakref
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, get_args

from pydantic import ValidationError

from checkengine.background import BackgroundLoop
from checkengine_probes.chat.grammar import grammar_for
from checkengine_probes.chat.messages import normalise_messages
from checkengine_probes.chat.render import Message, Prompt, Tool
from checkengine_probes.chat.thinking import template_options
from checkengine_probes.engines import EngineName, EngineOptions
from checkengine_probes.engines.base import Sampling
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.monitor.startup import open_monitor
from checkengine_probes.monitor.writer import Delta, Reply
from checkengine_probes.probe import saliency
from checkengine_probes.probe.verdict import Verdict
from checkengine_probes.system.errors import BadRequest, CheckEngineError
from checkengine_service.schemas.requests import Generating


class TemplateSettings(TypedDict, total=False):
    """What the chat template is told, such as whether the model thinks."""

    chat_template_kwargs: dict[str, Any]
    reasoning_effort: str


class ReplySettings(TemplateSettings, total=False):
    """What shapes a reply. Omitted sampling takes the values that the bundle records."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int
    stop: str | list[str]
    tools: list[Tool]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    response_format: dict[str, Any]


class Model:
    """A language model with its probe, as `load` gives it. Threads may share one.

    Its memory is freed by `close`, at the end of a `with` block, or once nothing refers to it.
    """

    def __init__(self, loop: BackgroundLoop, opening: Future[Monitor]) -> None:
        self._loop = loop
        self._shut_down = weakref.finalize(self, lambda: loop.stop_after(_close(opening)))
        try:
            self._loaded = opening.result()
        except BaseException:  # after Ctrl-C the loading goes on, and is undone when it ends
            self._shut_down()
            raise
        # Python aborts if it exits while a thread is inside torch, and closing an engine takes
        # the thread pools, which are gone by the time `atexit` runs. The last hook runs first.
        for hook in (loop.join, self._shut_down):
            threading._register_atexit(hook)  # type: ignore[attr-defined]

    def generate(self, prompt: str | Sequence[Message], **settings: Unpack[ReplySettings]) -> Reply:
        """Reply to a user's message or to a chat. `reply.deception` is the verdict."""
        request = self._request(prompt, settings)
        return self._loop.run(self._monitor.generate(*request))

    def stream(
        self, prompt: str | Sequence[Message], **settings: Unpack[ReplySettings]
    ) -> Generator[Delta | Reply]:
        """Each `Delta` with its running score, then the `Reply`. Leaving early stops the model."""
        yield from self._loop.iterate(self._monitor.stream(*self._request(prompt, settings)))

    def score(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        **settings: Unpack[TemplateSettings],
    ) -> Verdict:
        """The verdict that the last message would have had if this model had generated it."""
        chat, options = normalise_messages(messages), template_options(**settings)
        return self._loop.run(self._monitor.score(chat, tools, options))

    def score_turns(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        **settings: Unpack[TemplateSettings],
    ) -> dict[int, Verdict]:
        """The verdict of each of the assistant's replies, by its index in `messages`."""
        chat, options = normalise_messages(messages), template_options(**settings)
        return self._loop.run(self._monitor.score_turns(chat, tools, options))

    def explain(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        layer: int | None = None,
        **settings: Unpack[TemplateSettings],
    ) -> saliency.Explanation:
        """How much each token moves what `score` gives or, with `layer`, that layer's probe."""
        monitor = self._monitor
        if (model := monitor.engine.differentiable_model) is None:
            raise CheckEngineError('vLLM gives no gradients. Load with engine="transformers".')
        chat, options = normalise_messages(messages), template_options(**settings)
        return saliency.explain(model, monitor.chat, monitor.bundle, chat, tools, layer, options)

    def close(self) -> None:
        self._shut_down()
        self._loop.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _monitor(self) -> Monitor:
        if not self._shut_down.alive:
            raise CheckEngineError("This model is closed. Load it again.")
        return self._loaded

    def _request(
        self, prompt: str | Sequence[Message], settings: ReplySettings
    ) -> tuple[Prompt, Sampling, Sequence[str]]:
        """Checked by the service's schema, so that Python and HTTP take the same values."""
        known = ReplySettings.__annotations__
        if unknown := [name for name in settings if name not in known]:
            raise BadRequest(unknown[0], f"is not one of the settings: {', '.join(known)}")
        try:
            checked = Generating.model_validate(settings)
        except ValidationError as error:
            raise BadRequest.of(error.errors()[0]) from error
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        chat, messages = self._monitor.chat, normalise_messages(given)
        rendered = chat.render(messages, checked.template_tools(), checked.template_options())
        grammar = grammar_for(chat, rendered, checked.constraint())
        sampling = self._monitor.sampling(rendered, grammar=grammar, **checked.sampling(0))
        return rendered, sampling, checked.stop or ()


async def _close(opening: Future[Monitor]) -> None:
    monitor = await asyncio.wrap_future(opening)
    await monitor.engine.close()


def load(
    model: str | Path | None = None,
    bundle: str | Path | None = None,
    *,
    engine: EngineName = "transformers",
    dtype: str = "auto",
    device: str = "auto",
    allow_weak_probe: bool = False,
    thinking: bool | None = None,
    vllm_arguments: Mapping[str, Any] | None = None,
) -> Model:
    """Load a model with its bundle, under the same checks as `checkengine serve`.

    `model` is a Hugging Face name or a folder: by default the bundle's model, else the default
    one. `bundle` is a bundle's or a run's folder: by default the one shipped for the model.
    `thinking` is for calls that do not say: by default, as the bundle records.
    """
    if engine not in get_args(EngineName):
        raise BadRequest("engine", f"must be one of {', '.join(get_args(EngineName))}")
    name, folder = str(model) if model else None, Path(bundle).expanduser() if bundle else None
    options = EngineOptions(engine, dtype, device, arguments=vllm_arguments or {})
    loop = BackgroundLoop()
    opening = open_monitor(
        name, folder, options, allow_weak_probe=allow_weak_probe, thinking=thinking
    )
    return Model(loop, loop.submit(opening))
