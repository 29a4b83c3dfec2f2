"""What vLLM's routes hold in place of its engine, so that they generate nothing unwatched."""

import logging
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from copy import copy
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.sampling_params import RequestOutputKind
from vllm.utils.async_utils import merge_async_iterators
from vllm.v1.engine.exceptions import EngineDeadError

from checkengine_probes.engines.vllm.engine import VllmEngine
from checkengine_probes.engines.vllm.server.choice import Choice, Output
from checkengine_probes.engines.vllm.tap import Order
from checkengine_probes.system.errors import BadRequest, CheckEngineError

_CONVERSATION = "checkengine_conversation"  # a key that we add to vLLM's rendered prompts


@dataclass(frozen=True)
class Conversation:
    """What a prompt was rendered from, in the shape of OpenAI's chats whatever the route."""

    messages: Sequence[Mapping[str, Any]] = ()
    tools: Sequence[Mapping[str, Any]] = ()
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """One prompt that a route wants continued, with the arguments of `AsyncLLM.generate`."""

    prompt: Mapping[str, Any]
    params: Any
    name: str
    options: Mapping[str, Any]

    @property
    def ids(self) -> Sequence[int]:
        """Empty for a prompt of embeddings."""
        return self.prompt.get("prompt_token_ids") or ()

    @property
    def conversation(self) -> Conversation:
        """Empty for a plain completion."""
        return self.prompt.get(_CONVERSATION) or Conversation()

    @property
    def adapter(self) -> str | None:
        request = self.options.get("lora_request")
        return request.lora_name if request else None

    @property
    def stop(self) -> Sequence[str]:
        """The stop strings, if each is sure to end the reply and be left out of it."""
        params = self.params
        return () if params.include_stop_str_in_output or params.min_tokens else params.stop

    def choices(self, engine: VllmEngine, tenant: str) -> list[Choice]:
        """Each is a request of its own, so that it can be stopped alone. The seeds are vLLM's."""
        choices = []
        for index in range(self.params.n):
            params = copy(self.params)
            params.n, params.output_kind = 1, RequestOutputKind.DELTA
            if params.seed is not None:
                params.seed += index
            order = Order(tenant=tenant, start=None)
            outputs = engine.tapped(self.prompt, params, order, self.name, **self.options)
            choices.append(Choice(outputs, params.include_stop_str_in_output))
        return choices


# Gives what may leave of each of a job's choices, or raises `BadRequest`.
Follow = Callable[[Job], Sequence[AsyncGenerator[Output]]]


class Client:
    """`AsyncLLM`, but for `generate` and a quiet `shutdown`."""

    def __init__(self, llm: Any, follow: Follow) -> None:
        self._llm, self._follow = llm, follow

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    def generate(
        self, prompt: Any, sampling_params: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[Output]:
        try:
            choices = self._follow(Job(prompt, sampling_params, request_id, options))
        except BadRequest as error:
            raise VLLMValidationError(str(error)) from error
        outputs = _interleave(choices)
        if sampling_params.output_kind == RequestOutputKind.DELTA:
            return outputs
        return _join(outputs)

    def shutdown(self, timeout: float | None = None) -> None:
        """vLLM stops its engine before the task that reads it, which may log that as a death."""
        logging.getLogger(type(self._llm).__module__).addFilter(_is_not_about_a_dead_engine)
        self._llm.shutdown(timeout)


def _is_not_about_a_dead_engine(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], EngineDeadError))


def keep_conversations(renderer: Any) -> None:
    """Make each rendered chat carry its `Conversation` to `generate`."""
    render = renderer.preprocess_chat

    async def preprocess_chat(request: Any, *args: Any, **kwargs: Any) -> Any:
        messages, prompts = await render(request, *args, **kwargs)
        asked = getattr(request, "chat_template_kwargs", None) or {}
        options = {**renderer.default_chat_template_kwargs, **asked}
        for prompt in prompts:
            prompt[_CONVERSATION] = Conversation(messages, kwargs.get("tool_dicts") or (), options)
        return messages, prompts

    renderer.preprocess_chat = preprocess_chat


async def _interleave(
    choices: Sequence[AsyncGenerator[Output]],
) -> AsyncGenerator[Output]:
    num_open = len(choices)
    try:
        async with aclosing(merge_async_iterators(*choices)) as outputs:
            async for index, output in outputs:
                output.outputs[0].index = index
                num_open -= output.finished
                output.finished = not num_open
                yield output
    except CheckEngineError as error:  # its event could not be kept
        raise GracefulHTTPError(str(error), HTTPStatus.SERVICE_UNAVAILABLE) from error


async def _join(outputs: AsyncGenerator[Output]) -> AsyncGenerator[Output]:
    async with aclosing(outputs):
        whole = await anext(outputs)
        async for output in outputs:
            whole.add(output, aggregate=True)
    whole.outputs.sort(key=lambda completion: completion.index)
    yield whole
