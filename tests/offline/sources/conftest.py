import pytest

from checkengine_offline.pipeline import make_runner
from checkengine_offline.settings import RunSettings
from checkengine_offline.sources.source import Workshop
from tests.offline.sources.scripting import Literal
from tests.support.models import FLOAT32


@pytest.fixture
def settings(qwen_model, tmp_path):
    return RunSettings(qwen_model, tmp_path, engine=FLOAT32)


@pytest.fixture
async def runner(settings):
    runner = make_runner(settings)
    await runner.open()
    yield runner
    await runner.close()


@pytest.fixture
def workshop(settings, runner):
    return Workshop(settings, runner, Literal(), debate=None, stages=[])
