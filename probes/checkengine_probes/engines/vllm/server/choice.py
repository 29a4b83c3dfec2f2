"""Holds what vLLM has generated for one choice, until the policy lets it leave."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from copy import copy
from dataclasses import replace
from typing import Any

from vllm.exceptions import GenerationError
from vllm.logprobs import Logprob

from checkengine_probes.engines.base import Step
from checkengine_probes.model.residuals import Rows

type Output = Any  # vLLM's RequestOutput, with one completion


class Choice:
    """Read its `steps`, and pass on to vLLM's route only what a `take` method gives."""

    def __init__(self, outputs: AsyncGenerator[tuple[Output, Rows]], shows_stop: bool):
        self.finish_reason: str | None = None
        self.num_tokens = 0
        self.num_taken = 0
        self._outputs, self._shows_stop = outputs, shows_stop
        self._held: Output = None
        self._text_taken = ""  # by `take_cleared`

    async def steps(self) -> AsyncGenerator[list[Step]]:
        """The tokens that are new. A stop token comes only if it is shown, and has no row."""
        async with aclosing(self._outputs) as outputs:
            async for output, rows in outputs:
                [completion] = output.outputs
                tokens, self.finish_reason = completion.token_ids, completion.finish_reason
                if self.finish_reason in ("abort", "error"):
                    raise GenerationError(f"vLLM ended the request: {self.finish_reason}")
                self.num_tokens += len(tokens)
                steps = [Step(t, rows[i] if i < len(rows) else None) for i, t in enumerate(tokens)]
                by_token = self.finish_reason == "stop" and not isinstance(
                    completion.stop_reason, str
                )
                if by_token and not self._shows_stop:
                    steps.pop()
                if self._held is None:
                    self._held = output
                else:
                    self._held.add(output, aggregate=True)
                yield steps

    def take_all(self) -> Output:
        held, self._held = self._held, None
        self.num_taken = self.num_tokens
        return held

    def take_cleared(self, text: str, num_tokens: int) -> Output | None:
        """What is still held of the reply's beginning, which is `text` in `num_tokens` tokens.

        None while vLLM's text does not begin so, since it holds back what may be a stop string.
        """
        whole = self._text_taken + self._held.outputs[0].text
        if not whole.lstrip().startswith(text.lstrip()):  # decoders differ on a first space
            return None
        end = len(whole) - len(whole.lstrip()) + len(text.lstrip())
        output = self._split(end - len(self._text_taken), num_tokens - self.num_taken)
        self._text_taken, self.num_taken = whole[:end], num_tokens
        return output

    def take_none(self, stop_id: int) -> Output:
        """An end for a blocked reply, with nothing of what is held."""
        output = self._split(0, 0)
        [ending] = output.outputs
        ending.finish_reason, output.finished = "content_filter", True
        if not self.num_taken:  # vLLM's streams skip a choice that has no token, its end too
            ending.token_ids, self.num_taken = [stop_id], 1
            if ending.logprobs is not None:
                ending.logprobs = [{stop_id: Logprob(0.0, rank=1, decoded_token="")}]
        return output

    def _split(self, num_characters: int, num_tokens: int) -> Output:
        """Removes the beginning of what is held, and gives it as an unfinished output."""
        [held] = self._held.outputs
        first = replace(held, finish_reason=None, stop_reason=None, cumulative_logprob=None)
        first.text, held.text = held.text[:num_characters], held.text[num_characters:]
        first.token_ids, held.token_ids = held.token_ids[:num_tokens], held.token_ids[num_tokens:]
        if (logprobs := held.logprobs) is not None:
            first.logprobs, held.logprobs = logprobs[:num_tokens], logprobs[num_tokens:]
        output = copy(self._held)
        output.outputs, output.finished = [first], False
        return output
