"""The embedded engine on a GPU with and without the probe, on random weights of a 7B's shape."""

import asyncio
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from benchmarks.harness import Options, Row, race
from benchmarks.inputs import draws, length
from checkengine_offline.concurrency import together
from checkengine_offline.settings import middle_layers
from checkengine_probes.engines.base import Sampling, Tap
from checkengine_probes.engines.transformers.engine import TransformersEngine
from checkengine_probes.model.load import choose_dtype
from checkengine_probes.model.residuals import install_hooks
from checkengine_probes.probe.readout import Running

_SHAPE = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
_SHAPE |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}
_NAME = "Qwen2.5-7B, random weights"
_SPEED = {1: "Embedded engine on CUDA, one stream", 16: "Embedded engine on CUDA, 16 streams"}
_TRANSFERS = "Embedded engine on CUDA, transfers to the host"


def measure(options: Options) -> list[Row]:
    if not torch.cuda.is_available():
        works = [*_SPEED.values(), _TRANSFERS]
        return [Row(work, model=_NAME, not_measured="needs a CUDA GPU") for work in works]
    config = AutoConfig.for_model("qwen2", **_SHAPE)
    with torch.device("cuda") as device:
        model = AutoModelForCausalLM.from_config(config, dtype=choose_dtype(device))
    return compare(model.eval().requires_grad_(False), options)


def compare(model: PreTrainedModel, options: Options) -> list[Row]:
    install_hooks(model)
    layers = middle_layers(model.config.num_hidden_layers)
    tap = Tap(tuple(layers), torch.randn(len(layers), model.config.hidden_size, 1))
    engines = [TransformersEngine(model, tap), TransformersEngine(model, None)]
    for engine in engines:
        engine.scheduler.speculates = False  # random weights repeat themselves

    def play(engine: TransformersEngine, num_streams: int, number: int) -> int:
        rng, vocabulary = draws(options, number), range(model.config.vocab_size)
        jobs = [
            _reply(
                engine,
                rng.choices(vocabulary, k=length(rng, 64)),
                length(rng, options.size(128, 4)),
            )
            for _ in range(num_streams)
        ]
        return sum(asyncio.run(together(*jobs)))

    rows = []
    for num_streams, work in _SPEED.items():
        speed, bare = race([partial(play, e, num_streams) for e in engines], options.size(7, 1))
        rows.append(Row(work, "tokens/s", speed, _NAME, "no probe", bare, at_least=0.98))

    steps: list[None] = []
    with (
        model.register_forward_pre_hook(lambda *_: steps.append(None)),
        torch.profiler.profile() as profile,
    ):
        asyncio.run(together(*(_reply(engines[0], [token, 0], 16) for token in range(16))))
    transfers = sum(event.name.startswith("Memcpy DtoH") for event in profile.events())
    for engine in engines:
        asyncio.run(engine.close())
    # At least 1 as well, or a profiler that saw nothing would pass.
    return [
        *rows,
        Row(_TRANSFERS, "a step", [transfers / len(steps)], _NAME, at_least=1, at_most=1),
    ]


async def _reply(engine: TransformersEngine, prompt: list[int], num_tokens: int) -> int:
    running, count = Running(torch.zeros(1), "highest_token"), 0
    async for step in engine.generate(prompt, Sampling(num_tokens)):
        count += 1
        if step.projections is not None:
            running.push(step.projections, opens=False)
    return count
