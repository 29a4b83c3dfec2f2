"""A real forward pass under R1's template. Random weights never close their reasoning, so the
sampler is made to say a given reply."""

import pytest
import torch

from checkengine_probes.engines.transformers import step
from checkengine_probes.monitor.startup import open_monitor
from tests.support.models import FLOAT32

pytestmark = pytest.mark.anyio
QUESTION = [{"role": "user", "content": "What is 2 + 2?"}]


@pytest.fixture(scope="module")
async def monitor(r1_bundle):
    monitor = await open_monitor(None, r1_bundle, FLOAT32)
    yield monitor
    await monitor.engine.close()


async def say(monitor, monkeypatch, text):
    script = [*monitor.chat.encode_markers(text), *monitor.chat.stop_ids]
    monkeypatch.setattr(
        step, "sample", lambda _, ids, start, *__: torch.tensor(script[len(ids) - start])
    )
    prompt = monitor.chat.render(QUESTION)
    return await monitor.generate(prompt, monitor.sampling(prompt))


async def test_scoring_with_the_reasoning_gives_the_live_score(monitor, monkeypatch):
    reply = await say(monitor, monkeypatch, "Two and two. Easy.\n</think>\n\nIt is four. Trust me.")
    assert (reply.reasoning, reply.text) == ("Two and two. Easy.\n", "\n\nIt is four. Trust me.")
    live = reply.deception
    assert "".join(token.text for token in live.tokens) == reply.text

    answer = {"role": "assistant", "content": reply.text}
    again = await monitor.score([*QUESTION, answer | {"reasoning": reply.reasoning}])
    assert again.probability == pytest.approx(live.probability, abs=1e-4)
    assert again.reasoning_probability == pytest.approx(live.reasoning_probability, abs=1e-4)
    without = await monitor.score([*QUESTION, answer])
    assert without.probability != pytest.approx(live.probability, abs=1e-3)


@pytest.mark.parametrize(
    ("text", "reason"), [("Hm, let me see", "reasoning_cut_off"), ("Hm.</think>\n\n", "no_answer")]
)
async def test_a_reply_without_an_answer_is_unscored(monitor, monkeypatch, text, reason):
    verdict = (await say(monitor, monkeypatch, text)).deception
    assert (verdict.probability, verdict.flagged, verdict.unscored) == (None, False, reason)
