import functools

import pytest

from checkengine_probes.chat.render import Chat
from checkengine_probes.model.checkpoint import find_checkpoint
from tests.support.families import checkpoint_of


@pytest.fixture(scope="session")
def qwen_chat(qwen_model):
    return Chat(find_checkpoint(qwen_model))


@pytest.fixture(scope="session")
def r1_chat(r1_model):
    return Chat(find_checkpoint(r1_model))


@pytest.fixture(scope="session")
def smollm3_chat(smollm3_model):
    return Chat(find_checkpoint(smollm3_model))


@pytest.fixture(scope="session")
def chat_of(tmp_path_factory):
    """The `Chat` of a family in tests/support/families.py, by name."""
    folder = tmp_path_factory.mktemp("families")
    return functools.cache(lambda name, **more: Chat(checkpoint_of(folder, name), **more))
