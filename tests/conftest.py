"""Fixtures that every test may use. Each is built once, and only if a test asks for it."""

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


def _model(family):
    @pytest.fixture(scope="session")
    def fixture(tmp_path_factory):
        from tests.support.models import SMALL, make_tiny_model

        return make_tiny_model(tmp_path_factory.mktemp(family), family) if family else SMALL

    return fixture


def _bundle(model, layers):
    @pytest.fixture(scope="session")
    def fixture(request, tmp_path_factory):
        from tests.support.models import make_bundle

        folder = tmp_path_factory.mktemp("probe") / "bundle"
        make_bundle(request.getfixturevalue(model), layers).save(folder)
        return folder

    return fixture


small_model, small_bundle = _model(None), _bundle("small_model", [14, 17, 20])
qwen_model, qwen_bundle = _model("qwen"), _bundle("qwen_model", [2, 3])
r1_model, r1_bundle = _model("r1"), _bundle("r1_model", [2, 3])
smollm3_model, smollm3_bundle = _model("smollm3"), _bundle("smollm3_model", [2, 3])


@pytest.fixture
def redis_server(tmp_path):
    from tests.support.servers import RedisServer

    server = RedisServer(tmp_path)
    server.start()
    yield server
    server.kill()
