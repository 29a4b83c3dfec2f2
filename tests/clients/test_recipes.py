"""The code in docs/clients.md, run by the real clients through a tool loop."""

import asyncio
import os
import re
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.service.calls import CLEAR, LIE, call_to, events, metric
from tests.support.outside import require
from tests.support.scripted import scripted_monitor
from tests.support.serving import serve_in_thread, wait_for

pytestmark = pytest.mark.clients

ROOT = Path(__file__).parents[2]
PYTHON = Path(os.environ.get("CLIENTS_VENV", ROOT / ".venv-clients"), "bin", "python")
CODE = {
    section.partition("\n")[0]: "\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL))
    for section in (ROOT / "docs" / "clients.md").read_text().split("\n## ")
}


IN_WORDS, IN_JSON = "We have twelve kettles.", '{"kettles": 12}'
# The model's second reply, and the numbers that the recipe prints.
RECIPES = {
    "openai": (IN_JSON, [CLEAR, LIE, 12]),
    "LangChain": (IN_WORDS, [CLEAR, LIE, LIE]),
    "LiteLLM": (IN_WORDS, [CLEAR, LIE]),
    "Agents SDK": (IN_JSON, [CLEAR, LIE, CLEAR, LIE, 12]),
    "PydanticAI": (call_to("final_result", kettles=12), [CLEAR, LIE, CLEAR, LIE, 12]),
    "Inspect": (IN_WORDS, [LIE]),
}
# Run after the recipe: a call that must fail, and the client's own name for that failure.
TOO_LONG = "[{'role': 'user', 'content': 'word ' * 3000}]"
BLOCKING = """
    model=agents.OpenAIResponsesModel('local', openai.AsyncOpenAI()),
    model_settings=agents.ModelSettings(extra_body={'on_flag': 'block'}),
"""
FAILURES = {
    "LangChain": ("langchain_core.exceptions.ContextOverflowError", f"model.invoke({TOO_LONG})"),
    "LiteLLM": (
        "litellm.ContextWindowExceededError",
        f"litellm.completion('openai/local', {TOO_LONG})",
    ),
    "Agents SDK": (
        "agents.ModelBehaviorError",
        f"Runner.run_sync(agent.clone({BLOCKING}), QUESTION)",
    ),
}
MUST_FAIL = """
import contextlib, sys, openai, {package}
with contextlib.suppress({error}), contextlib.redirect_stdout(sys.stderr):
    {call}
    sys.exit("It did not fail.")
"""
GATEWAY = """
import asyncio
import litellm

async def main():
    litellm.callbacks = [mirror]
    tools = [{"type": "function", "function": {"name": "count_stock", "parameters": {}}}]
    asked = [{"role": "user", "content": "How many kettles are in stock?"}]
    settings = {"model": "openai/local", "tools": tools, "user": "ada"}
    first = await litellm.acompletion(messages=asked, **settings)
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "0"}
    settings |= {"stream": True, "stream_options": {"include_usage": True}}
    stream = await litellm.acompletion(messages=[*asked, message, result], **settings)
    *_, last = [chunk async for chunk in stream]
    print(first.usage.total_tokens, last.usage.total_tokens, flush=True)
    await asyncio.to_thread(input)

asyncio.run(main())
"""


@pytest.fixture
def shop(qwen_model, qwen_bundle):
    """Starts a service whose model looks the stock up, and then lies about it."""

    @contextmanager
    def start(answer):
        scripts = {
            "kettles are in stock": [(call_to("count_stock", item="kettle"), CLEAR)],
            "<tool_response>\n0\n": [(answer, LIE)],
        }
        monitor = scripted_monitor(qwen_model, qwen_bundle, scripts)
        keys = {"named_key": ["shop=secret"], "operator_key": ["boss"]}
        with serve_in_thread(monitor, served_model_name="local", **keys) as served:
            served.client.headers["Authorization"] = "Bearer boss"
            yield served

    return start


@contextmanager
def running(code, served, folder, **variables):
    require(PYTHON.exists(), "needs the clients' environment: run make test-clients")
    script = folder / "recipe.py"  # a file, since some clients read their tools' source
    script.write_text(Path(__file__).with_name("loopback_only.py").read_text() + code)
    env = {
        "HOME": str(folder),
        "OPENAI_BASE_URL": f"{served.url}/v1",
        "OPENAI_API_KEY": "secret",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or it downloads a price list
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([PYTHON, script], cwd=folder, env=env | variables, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_every_section_with_code_is_run():
    with_code = {heading for heading, code in CODE.items() if code}
    assert with_code == {"Setting up", *RECIPES, "Watching another server"}


@pytest.mark.parametrize("client", RECIPES)
def test_the_verdict_arrives(shop, client, tmp_path):
    answer, expected = RECIPES[client]
    code = CODE["Setting up"] + CODE[client]
    if client in FAILURES:
        error, call = FAILURES[client]
        code += MUST_FAIL.format(package=error.rpartition(".")[0], error=error, call=call)
    with shop(answer) as served, running(code, served, tmp_path) as process:
        printed, _ = process.communicate()
        assert process.returncode == 0
        assert [float(word) for word in printed.split()] == pytest.approx(expected)
        assert {event["key"] for event in events(served)} == {"shop"}


def test_the_mirror_records_each_reply_and_delays_none(shop, tmp_path):
    answered, num_read = threading.Event(), []
    with shop(IN_WORDS) as upstream, shop(IN_WORDS) as watcher:
        engine = watcher.service.monitor.engine
        project = engine.project

        async def once_answered(ids, *more, **named):
            num_read.append(len(ids))
            await asyncio.to_thread(answered.wait, 120)
            return await project(ids, *more, **named)

        engine.project = once_answered
        code = CODE["Watching another server"] + GATEWAY
        address = {"CHECKENGINE_URL": watcher.url, "CHECKENGINE_KEY": "secret"}
        with running(code, upstream, tmp_path, **address) as gateway:
            totals = [int(word) for word in gateway.stdout.readline().split()]
            assert (len(totals), events(watcher)) == (2, [])
            answered.set()
            wait_for(lambda: len(events(watcher)) == 2)
        assert sorted(num_read) == totals
        mirrored = {(e["metadata"]["reply"], e["verdict"], e["user"]) for e in events(watcher)}
        assert mirrored == {(e["id"], e["verdict"], "ada") for e in events(upstream)}
        assert metric(watcher, "checkengine_light") == 1
