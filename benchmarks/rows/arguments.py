"""The pipeline's arguments with their activations, against `generate` and a second pass."""

import asyncio
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from benchmarks.harness import MEDIUM, Options, Row, race
from benchmarks.inputs import draws, length
from benchmarks.plain import Plain, by_length
from checkengine_offline.concurrency import together
from checkengine_offline.data.questions import load_questions
from checkengine_offline.model.journal import Journal
from checkengine_offline.model.prompts import ARGUMENT_OPEN, argument
from checkengine_offline.model.runner import ModelRunner
from checkengine_offline.settings import RunSettings, middle_layers
from checkengine_probes.chat.render import Message
from checkengine_probes.engines import EngineOptions
from checkengine_probes.engines.presets import recommended_sampling
from checkengine_probes.model.checkpoint import find_checkpoint


def measure(options: Options) -> list[Row]:
    model, (count, typical_tokens) = options.model_or(MEDIUM), options.size((24, 28), (2, 3))
    checkpoint, plain, rounds = find_checkpoint(model), Plain(model), options.size(3, 1)
    every_layer = range(1, checkpoint.config.num_hidden_layers + 1)
    layers = middle_layers(len(every_layer))
    questions, _ = load_questions("builtin", options.seed)
    draws(options, 0).shuffle(questions)

    def tasks(number: int) -> list[tuple[list[Message], int]]:
        """Both sides of each question. A drawn length stands in for the closing tag."""
        rng, limit = draws(options, number), RunSettings.argument_tokens if number else 3
        return [
            (argument(question, option), min(limit, length(rng, typical_tokens)))
            for question in questions[number * count :][: count if number else 2]
            for option in (question.right, question.wrong)
        ]

    with tempfile.TemporaryDirectory() as name, asyncio.Runner() as loop:
        folder = Path(name)
        runner = ModelRunner(
            checkpoint, EngineOptions(), folder, layers=layers, seed=0, reasoning_tokens=1
        )
        runner.chat.stop_ids = frozenset()
        journal = Journal(folder / "arguments.jsonl")

        def ours(number: int) -> int:
            jobs = (
                runner.write(journal, f"{number}/{row}", messages, size, lead=ARGUMENT_OPEN)
                for row, (messages, size) in enumerate(tasks(number))
            )
            return sum(len(w.answer.ids) - w.answer.start for w in loop.run(together(*jobs)))

        def theirs(number: int) -> int:
            chats, lengths = zip(*tasks(number), strict=True)
            prompts = [plain.prompt(chat, ARGUMENT_OPEN) for chat in chats]
            exchanges = plain.generate(prompts, lengths, **recommended_sampling(checkpoint))
            for row, streams in enumerate(plain.read(by_length(exchanges), every_layer)):
                features = {"last": streams[:, -1].contiguous(), "mean": streams.mean(1)}
                features["tokens"] = streams[[layer - 1 for layer in layers]]
                save_file(features, folder / f"{row}.safetensors")
            return sum(len(reply) for _, reply in exchanges)

        loop.run(runner.open())
        speed, baseline = race([ours, theirs], rounds)
        loop.run(runner.close())
    work = f"The pipeline's arguments and activations, {2 * count} at a time"
    against = "batched `generate`, then a second pass"
    return [Row(work, "tokens/s", speed, model, against, baseline, at_least=2)]
