"""The order in which `Holdback` releases a reply that reasons."""

import pytest

from checkengine_probes.monitor.writer import Delta, Reply
from checkengine_probes.probe.bundle import load_bundle
from checkengine_service.policy import Holdback
from tests.service.calls import CLEAR, LIE
from tests.support.replica import verdict_of

THOUGHT = Delta("reasoning", "Hmm.", None)
FIRST, SECOND = Delta("text", "One.", 0.0), Delta("text", " Two.", CLEAR, opens_sentence=True)


@pytest.mark.parametrize(
    ("in_order", "deltas", "early", "late"),
    [
        (False, [THOUGHT, FIRST, SECOND], ["One."], ["Hmm.", " Two."]),
        (True, [THOUGHT, FIRST, SECOND], [], ["Hmm.", "One.", " Two."]),
        (True, [FIRST, SECOND], ["One."], [" Two."]),
    ],
)
@pytest.mark.parametrize("probability", [CLEAR, LIE])
def test_text_overtakes_reasoning_unless_the_order_must_hold(
    qwen_bundle, in_order, deltas, early, late, probability
):
    holdback = Holdback(load_bundle(qwen_bundle).manifest.threshold, in_order=in_order)
    assert [sent.text for delta in deltas for sent in holdback.push(delta)] == early

    reply = Reply("One. Two.", "Hmm.", [], "stop", 7, 3, verdict_of(probability, "One. Two."))
    rest, shown = holdback.finish(reply)
    if probability == CLEAR:
        assert ([delta.text for delta in rest], shown) == (late, reply)
    else:
        assert (rest, shown.text, shown.reasoning) == ([], "".join(early), None)
