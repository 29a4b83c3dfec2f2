"""vLLM takes a minute to start, so each module of these tests starts it once or twice."""

from importlib.util import find_spec

from tests.support.outside import require


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm"):
        require(find_spec("vllm"), "needs vLLM: make test-vllm")
