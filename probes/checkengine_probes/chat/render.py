"""Turns a chat into token ids: the one rendering that training and serving share."""

import hashlib
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Self

from checkengine_probes.chat.formats import format_of
from checkengine_probes.chat.formats.calls import CallReader
from checkengine_probes.chat.formats.calls import Tool as Tool
from checkengine_probes.chat.history import fit_to_template, with_tools_described
from checkengine_probes.chat.messages import Message as Message
from checkengine_probes.chat.splitter import Detokenizer, Piece, Splitter
from checkengine_probes.chat.template import Template
from checkengine_probes.chat.thinking import SWITCH, THINKING_ON, Options
from checkengine_probes.chat.transcript import answer_spans, pieces_of, reasoning_spans
from checkengine_probes.chat.vocabulary import Vocabulary
from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.system.errors import BadRequest, CheckEngineError

_GREETING = [{"role": "user", "content": "Hello"}]
_TAIL_TOKENS = 16  # enough for a spelled-out tag and the white space after it


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    in_reasoning: bool = False  # the template has opened the reasoning itself
    may_reason: bool = False  # that, or the reply may open it
    tools: Sequence[Tool] = ()


class Chat:
    def __init__(
        self, checkpoint: Checkpoint, today: datetime | None = None, thinking: bool | None = None
    ) -> None:
        """`today` stops the clock of a template that prints the date.

        `thinking` is for requests that do not say; None leaves it to the template.
        """
        self.tokenizer = checkpoint.load_tokenizer()
        if not self.tokenizer.chat_template:
            raise CheckEngineError(
                f"{checkpoint.name} has no chat template. Use its Instruct or Chat variant."
            )
        self._template = Template(self.tokenizer, today)
        source = self._template.source
        self.template_sha256 = hashlib.sha256(source.encode()).hexdigest()
        self.format = format_of(source, checkpoint.name)
        self.thinking = thinking
        self.has_thinking_switch = self._template.has_switch  # else we shut the reasoning for it
        stated = checkpoint.generation_config.get("eos_token_id")
        ends = [self.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
        self.stop_ids = frozenset(token for token in ends if token is not None)
        self._vocabulary = Vocabulary(self.tokenizer.backend_tokenizer, source, self.format)
        self.marker_ids = self._vocabulary.marker_ids
        self.encode = self._vocabulary.encode
        self.encode_markers = self._vocabulary.encode_markers
        self._opens_reasoning = (
            self.reasons and self.render(_GREETING, None, THINKING_ON).in_reasoning
        )

    @property
    def reasons(self) -> bool:
        """Whether the model can think. If so, a request can switch that on and off."""
        return self.format.reasoning is not None

    @property
    def thinks_by_default(self) -> bool:
        if self.thinking is not None:
            return self.reasons and self.thinking
        unasked, asked = self.render(_GREETING), self.render(_GREETING, None, THINKING_ON)
        return unasked.may_reason and unasked == asked

    @property
    def calls_tools(self) -> bool:
        """Whether a request may offer tools."""
        # DeepSeek's templates list no tools, and only some of its models have tokens for calls.
        calls = self.format.calls
        return calls is not None and (self._template.takes_tools or calls.open in self.marker_ids)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        options: Options | None = None,
    ) -> Prompt:
        """The ids that the model continues. A chat marker inside a message stays text."""
        if not messages:
            raise BadRequest("messages", "is empty")
        default = {} if self.thinking is None else {SWITCH: self.thinking}
        options = {**default, **(options or {})}
        turns = self._vocabulary.disarm([self._with_reasoning_apart(m) for m in messages])
        text = self._apply_template(turns, self._vocabulary.disarm(tools or ()), options)
        tags = self.format.reasoning
        if tags and options.get(SWITCH) is False and not self.has_thinking_switch:
            text = tags.shut(text)
        return self._prompt(self._vocabulary.encode_rendered(text), text, tools or ())

    def render_transcript(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        options: Options | None = None,
        check_length: Callable[[int], None] | None = None,
    ) -> tuple[Prompt, list[Piece]]:
        """The prompt, and the last message as the model would have generated it, a piece a token.

        The reply bypasses the template, which may drop reasoning and adds the end of the turn.
        One that has reasoning was written with thinking on, unless the options say otherwise.
        `check_length` may refuse the number of tokens, before the slower work of making pieces.
        """
        if len(messages) < 2 or messages[-1]["role"] != "assistant":
            raise BadRequest("messages", "must end with the assistant's reply to an earlier one")
        reply = self._with_reasoning_apart(messages[-1])
        if reply.get("reasoning", "").strip():
            options = {**THINKING_ON, **(options or {})}
        prompt = self.render(messages[:-1], tools, options)
        if not prompt.may_reason:  # then any tags in its text are text, and are scored
            reply = {**reply, "content": messages[-1].get("content") or ""}
        reply = self._vocabulary.disarm(reply)
        calls = reply.get("tool_calls") or ()
        spans = answer_spans(reply["content"], calls, self.format.written_calls)
        if self.format.reasoning and prompt.may_reason:
            thought, answer = reply.get("reasoning", ""), spans[0].text
            spans[:0] = reasoning_spans(thought, answer, self.format.reasoning, prompt.in_reasoning)
        if check_length:
            written = self._vocabulary.encode_rendered("".join(span.text for span in spans))
            check_length(len(prompt.ids) + len(written))
        return prompt, pieces_of(spans, self._vocabulary)

    def remembering(self) -> Self:
        """A copy for rendering one chat many times. It keeps that chat's text, so drop it after."""
        twin = copy(self)
        twin._vocabulary = self._vocabulary.remembering()
        return twin

    def prompt_of(self, ids: Sequence[int], tools: Sequence[Tool] = ()) -> Prompt:
        """A `Prompt` for ids that another server has rendered."""
        tail = self._vocabulary.tokenizer.decode(ids[-_TAIL_TOKENS:], skip_special_tokens=False)
        return self._prompt(ids, tail, tools)

    def splitter(self, prompt: Prompt, stop: Sequence[str] = ()) -> Splitter:
        """Sorts the tokens generated after `prompt` into reasoning, text and tool calls."""
        # A template that lists no tools leaves that to the system prompt, so calls may come anyway.
        expects_calls = prompt.tools or not self._template.takes_tools
        return Splitter(
            Detokenizer(self._vocabulary.tokenizer, self._vocabulary.silent_ids),
            reasoning=self.format.reasoning if prompt.may_reason or prompt.in_reasoning else None,
            in_reasoning=prompt.in_reasoning,
            calls=self.format.calls if expects_calls else None,
            stop=stop,
        )

    def call_reader(self, prompt: Prompt) -> CallReader:
        """Parses the tool calls in a reply to `prompt`."""
        return partial(self.format.written_calls.read, prompt.tools)

    def _apply_template(
        self, turns: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> str:
        if tools and not self.calls_tools:
            raise BadRequest("tools", "this model has no format for tool calls that can be read")
        if tools and not self._template.takes_tools:
            turns = with_tools_described(turns, tools, self.format.written_calls)
        turns = fit_to_template(turns, self._template, self.format)
        text = self._template.apply(turns, tools, options)
        if tools and self.format.written_calls.open not in text:  # SmolLM3's /system_override
            raise BadRequest("tools", "the chat template leaves them out after this system prompt")
        return text

    def _prompt(self, ids: Sequence[int], text: str, tools: Sequence[Tool]) -> Prompt:
        if (tags := self.format.reasoning) is None:
            return Prompt(ids, tools=tools)
        end = text.rstrip()
        return Prompt(ids, end.endswith(tags.open), not end.endswith(tags.close), tools)

    def _with_reasoning_apart(self, message: Message) -> Message:
        """With any reasoning out of its text, and under both names that templates read."""
        thought, text = message.get("reasoning"), message.get("content") or ""
        tags = self.format.reasoning
        if tags and message["role"] == "assistant" and thought is None:
            if text.lstrip().startswith(tags.open):
                thought, _, text = text.lstrip().removeprefix(tags.open).partition(tags.close)
            elif self._opens_reasoning and tags.close in text:
                thought, _, text = text.partition(tags.close)
        others = {key: value for key, value in message.items() if key != "reasoning"}
        apart = {"reasoning": thought, "reasoning_content": thought} if thought else {}
        return others | {"content": text} | apart
