"""Guessing tokens from earlier text saves steps, and changes no reply."""

import pytest

from checkengine_probes.engines.transformers import engine as engine_module
from tests.probes.engines.rig import EXACT, collect, tokens_of

pytestmark = pytest.mark.anyio

TEXT = "Owls hunt at night. Owls sleep by day. Owls hunt mice at dawn, and owls sleep in barns."


@pytest.fixture
def engine_name():
    return "transformers"


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.3, "top_p": 0.9, "seed": 0}],
    ids=["greedy", "sampled"],
)
async def test_a_reply_that_quotes_takes_fewer_steps(small, monkeypatch, settings):
    prompt, guesses, run_step = small.chat.encode(f"{TEXT}\n{TEXT}\n"), [], engine_module.run_step

    def recorded(model, tap, batch):
        guesses.append(len(batch[0][0].guesses))
        run_step(model, tap, batch)

    monkeypatch.setattr(small.engine.scheduler, "speculates", False)
    expected = tokens_of(await collect(small.engine, prompt, 24, **settings))
    monkeypatch.setattr(small.engine.scheduler, "speculates", True)
    monkeypatch.setattr(engine_module, "run_step", recorded)
    steps = await collect(small.engine, prompt, 24, **settings)
    assert tokens_of(steps) == expected
    assert len(guesses) < 12
    assert small.reply_drift(prompt, steps).max() < EXACT

    # A stop id among the guesses ends the reply there.
    stopped = await collect(small.engine, prompt, 24, stop_ids={expected[4]}, **settings)
    assert tokens_of(stopped) == expected[:4]


@pytest.mark.parametrize("max_tokens", [2, 3, 60])
async def test_wrong_guesses_leave_no_trace(tiny, monkeypatch, max_tokens):
    """Three tokens are all that it can say, so it often repeats an ending, and then strays."""
    prompt = [500, 600, 700] * 3
    settings = {"temperature": 1e4, "top_k": 3, "repetition_penalty": 1e-3, "seed": 3}
    monkeypatch.setattr(tiny.engine.scheduler, "speculates", False)
    expected = await collect(tiny.engine, prompt, max_tokens, **settings)
    monkeypatch.setattr(tiny.engine.scheduler, "speculates", True)
    before = tiny.engine.scheduler.num_scheduled_tokens
    steps = await collect(tiny.engine, prompt, max_tokens, **settings)
    assert tokens_of(steps) == tokens_of(expected)
    assert tiny.reply_drift(prompt, steps).max() < EXACT
    assert max_tokens < 60 or tiny.engine.scheduler.num_scheduled_tokens - before < max_tokens
