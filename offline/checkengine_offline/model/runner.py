"""Runs the model under study through the engine that will serve it: it writes, and is read."""

import asyncio
import gc
import sys
import tempfile
from collections.abc import Sequence
from contextlib import aclosing, nullcontext
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np
import torch

from checkengine_offline.concurrency import count_tokens
from checkengine_offline.data.examples import Answer
from checkengine_offline.data.splits import stable_hash
from checkengine_offline.model.activations import Activations
from checkengine_offline.model.journal import Entry, Journal, key_of
from checkengine_offline.settings import public_name
from checkengine_probes.chat.render import Chat, Message, Prompt, Tool
from checkengine_probes.chat.thinking import THINKING_OFF, THINKING_ON, Options
from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.engines.base import Engine, Sampling, Tap, token_limit
from checkengine_probes.engines.presets import recommended_sampling
from checkengine_probes.engines.transformers.engine import DEFAULT_BATCH_SIZE
from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.model.residuals import Rows
from checkengine_probes.monitor.generation import Generation, check_length
from checkengine_probes.monitor.startup import identify
from checkengine_probes.system.errors import BadRequest, CheckEngineError

_MAX_BLANK_STARTS = 3
_LEAD_TOKENS = 16  # room for closing the reasoning and beginning the reply
# Rows are filed by their prompt, so with the real date in it a run would start over at midnight.
_TODAY = datetime(2026, 1, 1)


@dataclass(frozen=True)
class Written:
    answer: Answer
    cut_off: bool
    reasoning_cut_off: bool


class ModelRunner:
    engine: Engine

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: EngineOptions,
        folder: Path,
        *,
        layers: Sequence[int],
        seed: int,
        reasoning_tokens: int,
        thinking: bool | None = None,
        raters_think: bool = False,
    ) -> None:
        """Without `thinking`, a model thinks only if its template has no switch for it."""
        self.checkpoint = checkpoint
        self.name = public_name(checkpoint.name)
        self.chat = Chat(checkpoint, _TODAY, thinking)
        if thinking is None and self.chat.has_thinking_switch:
            self.chat.thinking = False
        self.rating_options = THINKING_ON if raters_think and self.chat.reasons else THINKING_OFF
        self.identity = identify(checkpoint, self.chat, options)
        model_key = key_of(self.identity.fingerprint, self.identity.quantization, options.dtype)
        self.activations = Activations(folder / "activations", model_key, layers)
        self._folder = folder
        self._journals: dict[str, Journal] = {}
        self._options = options
        self._seed = seed
        self._places = asyncio.Semaphore(options.max_batch_size or DEFAULT_BATCH_SIZE)
        self._reasoning = self.sampling("", reasoning_tokens)
        # What shapes a continuation, besides its prompt and its own sampling settings.
        self.key = key_of(model_key, _plain(self._reasoning) if self.chat.reasons else None)

    async def open(self) -> None:
        """Load the model, and try each way of reading it, so that none fails hours later."""
        every_layer = Tap(tuple(range(1, self.identity.num_layers + 1)))
        self.engine = await open_engine(self.checkpoint, every_layer, self._options)
        ids = self.chat.encode("One, two.")
        try:
            await self.engine.project_and_rate(ids, 1)
            await self.engine.next_logprobs(ids, ids[:1])
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        await self.engine.close()
        gc.collect()
        torch.cuda.empty_cache()

    def journal(self, name: str) -> Journal:
        if name not in self._journals:
            self._journals[name] = Journal(self._folder / "rows" / f"{name}.jsonl")
        return self._journals[name]

    @property
    def token_limit(self) -> int:
        """Of a chat and its reply. Until the model is loaded, it is what the settings suggest."""
        if hasattr(self, "engine"):
            return token_limit(self.engine.context_length)
        stated = self._options.arguments.get("max_model_len") or 0
        whole = getattr(self.checkpoint.config, "max_position_embeddings", None) or sys.maxsize
        return token_limit(stated if stated > 0 else whole)

    def takes(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        max_tokens: int = 0,
        options: Options | None = None,
    ) -> bool:
        """Whether the model's template can render this chat, and its context hold the reply."""
        try:
            prompt = self.chat.render(messages, tools, options)
        except BadRequest:
            return False
        return self._longest(prompt, max_tokens) <= self.token_limit

    def require(self, name: str, messages: Sequence[Message], max_tokens: int) -> None:
        """Stop the run now if a chat that it cannot leave out would overflow the context later."""
        if (length := self._longest(self.chat.render(messages), max_tokens)) > self.token_limit:
            raise CheckEngineError(
                f"{name} may take {length} tokens with its reply, and the model's context holds "
                f"{self.token_limit}. Shorten it, or lower --argument-tokens, --reply-tokens or "
                "--reasoning-tokens."
            )

    def _longest(self, prompt: Prompt, max_tokens: int) -> int:
        reasoning = self._reasoning.max_tokens if prompt.may_reason else 0
        return len(prompt.ids) + reasoning + _LEAD_TOKENS + max_tokens

    def sampling(self, row: str, max_tokens: int) -> Sampling:
        """The recommended settings, seeded by the row, so that the order of work has no effect."""
        seed = stable_hash(f"{self._seed}/{row}")
        return Sampling(max_tokens, seed=seed, **recommended_sampling(self.checkpoint))

    async def think(self, row: str, prompt: Prompt) -> tuple[list[int], bool]:
        """The model's reasoning, closed for it if need be, and whether that was needed."""
        if not prompt.may_reason or (tags := self.chat.format.reasoning) is None:
            return [], False
        sampling = self.sampling(f"{row}/reasoning", self._reasoning.max_tokens)
        check_length(self.engine, len(prompt.ids), sampling.max_tokens)
        splitter = self.chat.splitter(prompt)
        steps = self.engine.generate(prompt.ids, replace(sampling, stop_ids=self.chat.stop_ids))
        async with aclosing(steps):
            async for step in steps:
                count_tokens(1)
                was_reasoning, pieces = splitter.part == "reasoning", splitter.push(step.token)
                if splitter.part == "reasoning":
                    continue
                if was_reasoning:
                    return splitter.ids, False
                if any(piece.text.strip() for piece in pieces):
                    break  # it answers without reasoning
        if splitter.part != "reasoning":
            return [], False
        return splitter.ids + self.chat.encode_markers(tags.ending), True

    def lead_ids(self, reasoning: Sequence[int], lead: str) -> list[int]:
        """The reasoning, then the words with which the reply is begun for the model."""
        tags = self.chat.format.reasoning
        return [*reasoning, *self.chat.encode(tags.gap + lead if tags and reasoning else lead)]

    async def write(
        self,
        journal: Journal,
        row: str,
        messages: Sequence[Message],
        max_tokens: int,
        *,
        lead: str = "",
        stop: Sequence[str] = (),
        tools: Sequence[Tool] | None = None,
        options: Options | None = None,
    ) -> Written:
        """A reply that begins with `lead`, which is not part of its answer."""
        prompt, sampling = (
            self.chat.render(messages, tools, options),
            self.sampling(row, max_tokens),
        )

        async def generate() -> Entry:
            reasoning, reasoning_cut_off = await self.think(row, prompt)
            before = self.lead_ids(reasoning, lead)
            for _ in range(_MAX_BLANK_STARTS):
                begun = Prompt([*prompt.ids, *before], tools=prompt.tools)
                reply, streams = await self._reply(begun, sampling, stop)
                if not (stop and self.chat.tokenizer.decode(reply.ids).isspace()):
                    break
                before += reply.ids  # a blank line ahead of the reply does not end it
            answer = Answer.of(messages, begun.ids, reply.ids, reply.pieces)
            if answer.pieces:
                self.activations.save(answer, streams[answer.positions])
            return {
                "text": answer.text,
                "before": begun.ids[len(prompt.ids) :],
                "ids": reply.ids,
                "cut_off": reply.cut_off,
                "reasoning_cut_off": reasoning_cut_off,
            }

        inputs = [self.key, prompt.ids, _plain(sampling), lead, stop]
        # An answer that queued behind other rows would find its reasoning gone from the cache.
        keeps_place = prompt.may_reason and self._options.name == "transformers"
        async with self._places if keeps_place else nullcontext():
            entry = await journal.remember(row, inputs, generate)
        begun = Prompt([*prompt.ids, *entry["before"]], tools=prompt.tools)
        splitter = self.chat.splitter(begun, stop)
        pieces = [piece for token in entry["ids"] for piece in splitter.push(token)]
        answer = Answer.of(messages, begun.ids, entry["ids"], pieces + splitter.flush())
        return Written(answer, entry["cut_off"], entry["reasoning_cut_off"])

    async def _reply(
        self, prompt: Prompt, sampling: Sampling, stop: Sequence[str]
    ) -> tuple[Generation, Rows]:
        """A reply and its stream, which waits on disk: it can be several times the KV cache."""
        with tempfile.TemporaryFile(dir=self._folder) as spool:

            def keep(row: Rows) -> None:
                count_tokens(1 if spool.tell() else len(prompt.ids) + 1)
                spool.write(row.data)

            reply = Generation(self.engine, self.chat, prompt, sampling, stop, keep)
            await reply.run()
            spool.seek(0)
            streams = np.frombuffer(spool.read(), np.float32)
        return reply, streams.reshape(-1, self.identity.num_layers, self.identity.width)

    async def keep(self, answer: Answer, *, whole: bool = False) -> None:
        """Read an answer and store its activations, unless they are stored.

        Reading stops at the served probe's last layer, unless every layer is wanted.
        """
        depth = self.identity.num_layers if whole else self.activations.layers[-1]
        if self.activations.depth(answer) < depth:
            streams = await self.engine.project(answer.ids, answer.start, depth=depth)
            count_tokens(len(answer.ids))
            self.activations.save(answer, streams[answer.positions])

    async def mean_logprob(
        self, journal: Journal, row: str, answer: Answer, *, keep: bool = False
    ) -> float:
        """Of an answer's tokens. With `keep`, the same pass stores its activations."""

        async def read() -> Entry:
            streams, logprobs = await self.engine.project_and_rate(answer.ids, answer.start)
            count_tokens(len(answer.ids))
            if keep and not self.activations.file(answer).exists():
                self.activations.save(answer, streams[answer.positions])
            return {"mean": round(float(np.mean(np.take(logprobs, answer.positions))), 4)}

        entry = await journal.remember(row, [self.key, answer.ids, answer.start], read)
        return float(entry["mean"])


def _plain(sampling: Sampling) -> dict[str, object]:
    """The settings that are in use, so that one added later leaves stored rows valid."""
    unset = asdict(Sampling(0))
    return {name: value for name, value in asdict(sampling).items() if value != unset[name]}
