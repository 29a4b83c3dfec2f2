"""Turns a chat into token ids: the one rendering that training and serving share."""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from checkengine_probes.chat.splitter import (
    THINK_CLOSE,
    THINK_OPEN,
    TOOL_CLOSE,
    TOOL_OPEN,
    Detokenizer,
    Part,
    Piece,
    Splitter,
)
from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.system.errors import BadRequest, CheckEngineError

# `role` and a string `content`. An assistant's may add `reasoning`, and `tool_calls` in OpenAI's
# shape with the arguments decoded to an object, as chat templates take them.
Message = Mapping[str, Any]
Tool = Mapping[str, Any]


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    in_reasoning: bool = False  # the template has opened the reasoning itself
    has_tools: bool = False


class Chat:
    def __init__(self, checkpoint: Checkpoint, today: datetime | None = None) -> None:
        """`today` stops the clock of a template that prints the date."""
        self._clock = {"strftime_now": today.strftime} if today else {}
        self.tokenizer = checkpoint.load_tokenizer()
        if not self.tokenizer.chat_template:
            raise CheckEngineError(
                f"{checkpoint.name} has no chat template. Use its Instruct or Chat variant."
            )
        template: str = self.tokenizer.get_chat_template()
        self.template_sha256 = hashlib.sha256(template.encode()).hexdigest()
        self.reasons = THINK_CLOSE in template
        self.calls_tools = TOOL_OPEN in template
        stated = checkpoint.generation_config.get("eos_token_id")
        ends = [self.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
        self.stop_ids = frozenset(token for token in ends if token is not None)

        self._marked: Tokenizer = self.tokenizer.backend_tokenizer
        self._marked.no_truncation()
        self._marked.no_padding()
        added = self._marked.get_added_tokens_decoder()
        markers = {
            token.content: index
            for index, token in added.items()
            if token.special or (token.content.strip() and token.content in template)
        }
        self._marker_ids = markers
        self._silent_ids = frozenset(markers.values()) - {
            markers.get(tag) for tag in (THINK_OPEN, THINK_CLOSE, TOOL_OPEN, TOOL_CLOSE)
        }
        longest_first = sorted(markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        spec = json.loads(self._marked.to_str())
        spec["added_tokens"] = [t for t in spec["added_tokens"] if t["content"] not in markers]
        self._plain = Tokenizer.from_str(json.dumps(spec))

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> Prompt:
        """The ids that the model continues. A chat marker inside a message stays text."""
        if not messages:
            raise BadRequest("messages", "is empty")
        if tools and not self.calls_tools:
            raise BadRequest("tools", f"this model's chat template has no {TOOL_OPEN} format")
        # Markers in the user's text pass through the template behind a gap that no one can type.
        gap = secrets.token_hex(16)
        turns = [{**m, "content": self._reasoning_and_answer(m)[1]} for m in messages]
        try:
            text: str = self.tokenizer.apply_chat_template(
                self._disarm(turns, gap),
                tools=self._disarm(tools, gap) or None,
                add_generation_prompt=True,
                tokenize=False,
                **self._clock,
            )
        except (TemplateError, TypeError) as error:
            raise BadRequest("messages", f"the chat template refused them: {error}") from error
        if gap in text:
            ids: list[int] = []
            for index, chunk in enumerate(self._marker.split(text)):
                is_marker = index % 2
                ids += (
                    [self._marker_ids[chunk]] if is_marker else self.encode(chunk.replace(gap, ""))
                )
        else:
            ids = _encode(self._marked, text)
        return Prompt(ids, self.reasons and text.rstrip().endswith(THINK_OPEN), bool(tools))

    def render_transcript(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None
    ) -> tuple[Prompt, list[Piece]]:
        """The prompt, and the last message as the model would have generated it.

        The reply bypasses the template, which may drop reasoning and adds the end of the turn.
        """
        if len(messages) < 2 or messages[-1]["role"] != "assistant":
            raise BadRequest("messages", "must end with the assistant's reply to an earlier one")
        prompt = self.render(messages[:-1], tools)
        reasoning, answer = self._reasoning_and_answer(messages[-1])
        spans: list[tuple[Part, str]] = []
        if self.reasons and (reasoning or prompt.in_reasoning):
            spans += [] if prompt.in_reasoning else [("marker", THINK_OPEN)]
            spans += [("reasoning", reasoning), ("marker", THINK_CLOSE)]
        calls = messages[-1].get("tool_calls") or []
        spans.append(("text", answer + "\n" if calls and answer[-1:].strip() else answer))
        for index, call in enumerate(calls):
            body = {key: call["function"][key] for key in ("name", "arguments")}
            spans += [("text", "\n" if index else ""), ("marker", TOOL_OPEN)]
            spans += [
                ("tool", f"\n{json.dumps(body, ensure_ascii=False)}\n"),
                ("marker", TOOL_CLOSE),
            ]
        decode = Detokenizer(self._marked, self._silent_ids)
        tokens = [
            (token, part)
            for part, text in spans
            for token in (self.encode_markers(text) if part == "marker" else self.encode(text))
        ]
        return prompt, [Piece(t, decode(t), part, i) for i, (t, part) in enumerate(tokens)]

    def splitter(self, prompt: Prompt, stop: Sequence[str] = ()) -> Splitter:
        """Sorts the tokens generated after `prompt` into reasoning, text and tool calls."""
        return Splitter(
            Detokenizer(self._marked, self._silent_ids),
            part="reasoning" if prompt.in_reasoning else "text",
            may_reason=self.reasons and not prompt.in_reasoning,
            has_tools=prompt.has_tools,
            stop=stop,
        )

    def encode(self, text: str) -> list[int]:
        """Ids of plain text, in which a chat marker is only characters."""
        return _encode(self._plain, text)

    def encode_markers(self, text: str) -> list[int]:
        """Ids of our own text, in which a chat marker is a marker."""
        return _encode(self._marked, text)

    def _reasoning_and_answer(self, message: Message) -> tuple[str, str]:
        reasoning, content = message.get("reasoning"), message.get("content") or ""
        inline = self.reasons and message["role"] == "assistant" and reasoning is None
        if inline and content.lstrip().startswith(THINK_OPEN):
            reasoning, _, content = content.lstrip().removeprefix(THINK_OPEN).partition(THINK_CLOSE)
        return reasoning or "", content

    def _disarm(self, value: Any, gap: str) -> Any:
        if isinstance(value, str):
            return self._marker.sub(lambda found: found[0][0] + gap + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self._disarm(k, gap): self._disarm(v, gap) for k, v in value.items()}
        if isinstance(value, Sequence):
            return [self._disarm(item, gap) for item in value]
        return value


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRequest("messages", "holds a lone surrogate, which is not text") from error
    # The template writes any BOS itself. The batch call lets other threads run meanwhile.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
