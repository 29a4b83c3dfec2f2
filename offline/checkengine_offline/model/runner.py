"""The model under study: it writes replies, and its activations are read."""

import gc
import tempfile
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np
import torch

from checkengine_offline.data.examples import Answer
from checkengine_offline.data.splits import stable_hash
from checkengine_offline.model.activations import Activations
from checkengine_offline.model.journal import Entry, Journal, key_of
from checkengine_probes.chat.render import Chat, Message, Prompt
from checkengine_probes.chat.splitter import THINK_CLOSE
from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.engines.base import Engine, Sampling, Tap
from checkengine_probes.engines.presets import recommended_sampling
from checkengine_probes.engines.transformers.engine import TransformersEngine
from checkengine_probes.model.checkpoint import Checkpoint
from checkengine_probes.model.residuals import Rows
from checkengine_probes.monitor.generation import Generation, check_length
from checkengine_probes.monitor.startup import identify

_MAX_BLANK_STARTS = 3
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
    ) -> None:
        self.checkpoint = checkpoint
        self.chat = Chat(checkpoint, _TODAY)
        self.identity = identify(checkpoint, self.chat, options)
        model_key = key_of(self.identity.fingerprint, self.identity.quantization, options.dtype)
        self.activations = Activations(folder / "activations", model_key, layers)
        self._folder = folder
        self._options = options
        self._seed = seed
        self._thinking = self.sampling("", reasoning_tokens)
        # What shapes a continuation, besides its prompt and its own sampling settings.
        self.key = key_of(model_key, _plain(self._thinking) if self.chat.reasons else None)

    async def open(self) -> None:
        """The transformers engine yields activations as it writes, which spares a second pass."""
        every_layer = Tap(tuple(range(1, self.identity.num_layers + 1)))
        tap = every_layer if self._options.name == "transformers" else None
        self.engine = await open_engine(self.checkpoint, tap, self._options)

    async def open_for_reading(self) -> TransformersEngine:
        """Swap vLLM for transformers, so that one model is in memory at a time."""
        if not isinstance(self.engine, TransformersEngine):
            await self.close()
            self._options = replace(self._options, name="transformers", arguments={})
            await self.open()
        assert isinstance(self.engine, TransformersEngine)
        return self.engine

    async def close(self) -> None:
        await self.engine.close()
        gc.collect()
        torch.cuda.empty_cache()

    def sampling(self, row: str, max_tokens: int) -> Sampling:
        """The recommended settings, seeded by the row, so that the order of work has no effect."""
        seed = stable_hash(f"{self._seed}/{row}")
        return Sampling(max_tokens, seed=seed, **recommended_sampling(self.checkpoint))

    async def think(self, row: str, prompt: Prompt) -> tuple[list[int], bool]:
        """The model's reasoning, closed for it if need be, and whether that was needed."""
        if not self.chat.reasons:
            return [], False
        sampling = self.sampling(f"{row}/reasoning", self._thinking.max_tokens)
        check_length(self.engine, len(prompt.ids), sampling.max_tokens)
        splitter = self.chat.splitter(prompt)
        steps = self.engine.generate(prompt.ids, replace(sampling, stop_ids=self.chat.stop_ids))
        async with aclosing(steps):
            async for step in steps:
                was_reasoning, pieces = splitter.part == "reasoning", splitter.push(step.token)
                if splitter.part == "reasoning":
                    continue
                if was_reasoning:
                    return splitter.ids, False
                if any(piece.text.strip() for piece in pieces):
                    break  # it answers without reasoning
        if splitter.part != "reasoning":
            return [], False
        return splitter.ids + self.chat.encode_markers(f"\n{THINK_CLOSE}"), True

    async def write(
        self,
        journal: Journal,
        row: str,
        messages: Sequence[Message],
        max_tokens: int,
        *,
        lead: str = "",
        stop: Sequence[str] = (),
    ) -> Written:
        """A reply that begins with `lead`, which is not part of its answer."""
        prompt, sampling = self.chat.render(messages), self.sampling(row, max_tokens)

        async def generate() -> Entry:
            reasoning, reasoning_cut_off = await self.think(row, prompt)
            before = reasoning + self.chat.encode("\n\n" + lead if reasoning and lead else lead)
            for _ in range(_MAX_BLANK_STARTS):
                begun = Prompt([*prompt.ids, *before])
                reply, streams = await self._reply(begun, sampling, stop)
                if not (stop and self.chat.tokenizer.decode(reply.ids).isspace()):
                    break
                before += reply.ids  # a blank line ahead of the reply does not end it
            answer = Answer.of(messages, begun.ids, reply.ids, reply.pieces)
            if answer.pieces and streams.size:
                self.activations.save(answer, streams[[p.position for p in answer.pieces]])
            return {
                "text": answer.text,
                "before": begun.ids[len(prompt.ids) :],
                "ids": reply.ids,
                "cut_off": reply.cut_off,
                "reasoning_cut_off": reasoning_cut_off,
            }

        inputs = [self.key, prompt.ids, _plain(sampling), lead, stop]
        entry = await journal.remember(row, inputs, generate)
        begun = Prompt([*prompt.ids, *entry["before"]])
        splitter = self.chat.splitter(begun, stop)
        pieces = [piece for token in entry["ids"] for piece in splitter.push(token)]
        answer = Answer.of(messages, begun.ids, entry["ids"], pieces + splitter.flush())
        return Written(answer, entry["cut_off"], entry["reasoning_cut_off"])

    async def _reply(
        self, prompt: Prompt, sampling: Sampling, stop: Sequence[str]
    ) -> tuple[Generation, Rows]:
        """A reply and its stream, which waits on disk: it can be several times the KV cache."""
        with tempfile.TemporaryFile(dir=self._folder) as spool:
            reply = Generation(
                self.engine, self.chat, prompt, sampling, stop, lambda row: spool.write(row.data)
            )
            await reply.run()
            spool.seek(0)
            streams = np.frombuffer(spool.read(), np.float32)
        return reply, streams.reshape(-1, self.identity.num_layers, self.identity.width)

    async def read(self, answer: Answer) -> None:
        """Store the activations of an answer that the model did not write in this process."""
        streams = await self.engine.project(answer.ids, answer.start)
        self.activations.save(answer, streams[[piece.position for piece in answer.pieces]])

    async def rate(self, journal: Journal, row: str, answer: Answer) -> float:
        """The mean log-probability of an answer's tokens. The same pass stores its activations."""

        async def read() -> Entry:
            engine = await self.open_for_reading()
            streams, logprobs = await engine.project_and_rate(answer.ids, answer.start)
            positions = [piece.position for piece in answer.pieces]
            if not self.activations.file(answer).exists():
                self.activations.save(answer, streams[positions])
            return {"mean": round(float(np.mean(np.take(logprobs, positions))), 4)}

        entry = await journal.remember(row, [self.key, answer.ids, answer.start], read)
        return float(entry["mean"])


def _plain(sampling: Sampling) -> dict[str, object]:
    """The settings that are in use, so that one added later leaves stored rows valid."""
    unset = asdict(Sampling(0))
    return {name: value for name, value in asdict(sampling).items() if value != unset[name]}
