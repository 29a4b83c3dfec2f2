"""One reply that quotes its prompt, with prompt lookup and without."""

from functools import partial
from unittest.mock import patch

from benchmarks.harness import LARGE, Options, Row, race
from benchmarks.inputs import draws, passage
from benchmarks.probe import monitor_for
from checkengine_probes.engines.base import Sampling
from checkengine_probes.engines.transformers.engine import TransformersEngine

_TASKS = {
    "copying a document": "Copy this text exactly, and add nothing:\n\n{}",
    "open-ended text": "Write a short story that this reminds you of:\n\n{}",
}


def measure(options: Options) -> list[Row]:
    model, num_tokens = options.model_or(LARGE), options.size(96, 4)
    with monitor_for(model) as (monitor, runner):
        engine = monitor.engine
        assert isinstance(engine, TransformersEngine)

        def reply(task: str, speculates: bool, number: int) -> int:
            text = task.format(passage(draws(options, number), num_tokens, "assistant"))
            prompt = monitor.chat.render([{"role": "user", "content": text}])
            engine.scheduler.recent.clear()  # or the second contender would find the prompt read
            with patch.object(engine.scheduler, "speculates", speculates):
                return runner.run(monitor.generate(prompt, Sampling(num_tokens))).completion_tokens

        rows = []
        for name, task in _TASKS.items():
            contenders = [partial(reply, task, speculates) for speculates in (True, False)]
            speed, baseline = race(contenders, options.size(5, 1))
            work = f"Embedded engine with prompt lookup, {name}"
            rows.append(Row(work, "tokens/s", speed, model, "without it", baseline))
    return rows
