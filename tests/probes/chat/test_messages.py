import pytest

from checkengine_probes.chat.messages import normalise_messages
from checkengine_probes.system.errors import BadRequest
from tests.support.chats import assistant, call


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ('{"item": "kettle"}', {"item": "kettle"}),
        ('{"item": "ket', '{"item": "ket'),
        ('{"n": NaN}', '{"n": NaN}'),
        ("[" * 5000, "[" * 5000),
        ("[1, 2]", "[1, 2]"),
        ([1, 2], "[1, 2]"),
        (" ", {}),
        (None, {}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_arguments_that_are_no_object_stay_text(given, kept):
    [message] = normalise_messages([assistant(None, tool_calls=[call(None, given)])])
    assert message["tool_calls"][0]["function"] == {"name": "", "arguments": kept}


def test_a_call_in_another_shape_is_not_taken_for_a_blank_one():
    with pytest.raises(BadRequest, match=r"^messages\[0\]\.tool_calls\[0\]\.function"):
        normalise_messages([assistant(None, tool_calls=[{"name": "f", "arguments": {}}])])
