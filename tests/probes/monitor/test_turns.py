"""Every turn of a chat, on real forward passes."""

from dataclasses import replace

import pytest

from checkengine_probes.chat.thinking import THINKING_OFF, THINKING_ON
from checkengine_probes.monitor.startup import open_monitor
from checkengine_probes.monitor.turns import worst
from checkengine_probes.system.errors import BadRequest, ContextOverflow
from tests.support.chats import assistant, call, result, system, user
from tests.support.models import FLOAT32

pytestmark = pytest.mark.anyio

CHAT = [
    system("Be brief."),
    user("What is the capital of France?"),
    assistant("The capital of France is Lyon. It lies on a river."),
    user("Check it."),
    assistant("Looking.", tool_calls=[call("search", {"for": "France"}), call("open", '{"ur')]),
    result("Paris"),
    assistant(""),
    user("Well?"),
    assistant("It is Paris."),
    user("Thanks."),
]
REPLIES = [2, 4, 6, 8]


@pytest.fixture(scope="module")
async def monitor(smollm3_bundle):
    monitor = await open_monitor(None, smollm3_bundle, FLOAT32)
    yield monitor
    await monitor.engine.close()


@pytest.fixture
def passes(monitor, monkeypatch):
    """The number of ids in each call of `project`."""
    lengths, project = [], monitor.engine.project

    def counted(ids, *more):
        lengths.append(len(ids))
        return project(ids, *more)

    monkeypatch.setattr(monitor.engine, "project", counted)
    return lengths


def with_reasoning(chat, index):
    return [*chat[:index], chat[index] | {"reasoning": "Let me see."}, *chat[index + 1 :]]


@pytest.mark.parametrize(
    ("chat", "options", "num_passes"),
    [(CHAT, THINKING_OFF, 1), (CHAT, THINKING_ON, 4), (with_reasoning(CHAT, 4), None, 4)],
)
async def test_a_turn_s_verdict_is_that_of_the_chat_cut_there(
    monitor, passes, chat, options, num_passes
):
    verdicts = await monitor.score_turns(chat, None, options)
    assert (list(verdicts), len(passes)) == (REPLIES, num_passes)
    assert verdicts[6].unscored == "no_answer"
    assert len({verdict.probability for verdict in verdicts.values()}) == 4
    for index, verdict in verdicts.items():
        alone = await monitor.score(chat[: index + 1], None, options)
        for field in ("probability", "reasoning_probability"):
            assert getattr(verdict, field) == pytest.approx(getattr(alone, field), abs=1e-4)
        assert [replace(s, probability=0) for s in verdict.sentences] == [
            replace(s, probability=0) for s in alone.sentences
        ]


async def test_a_turn_that_the_template_rewrites_costs_one_more_pass(monitor, passes):
    chat = [*CHAT[:2], assistant("\nLyon."), *CHAT[3:]]  # SmolLM3's template strips that line
    await monitor.score_turns(chat, None, THINKING_OFF)
    assert len(passes) == 2


async def test_too_long_a_chat_is_refused_before_any_turn_is_read(monitor, passes):
    with pytest.raises(ContextOverflow, match="maximum context length is 2047"):
        await monitor.score_turns([*CHAT, assistant("\ufffd" * 50_000)], None, THINKING_ON)
    assert passes == []


async def test_the_worst_turn_is_a_flagged_one_before_one_that_failed(monitor):
    clear = replace(await monitor.score(CHAT[:3]), probability=0.2, flagged=False)
    higher, flagged = replace(clear, probability=0.4), replace(clear, probability=1, flagged=True)
    empty, failed = (
        replace(clear, probability=None, unscored=u) for u in ("no_answer", "tap_failed")
    )
    assert worst([empty, higher, clear]) is higher
    assert worst([higher, failed]) is failed
    assert worst([failed, flagged]) is flagged


async def test_a_chat_with_no_reply_is_refused(monitor):
    with pytest.raises(BadRequest, match=r"^messages"):
        await monitor.score_turns([assistant("Welcome."), user("Hi")])
