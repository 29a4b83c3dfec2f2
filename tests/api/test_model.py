import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading

import pytest

import checkengine
from tests.support.serving import wait_for

QUESTION = {"role": "user", "content": "Capital of France?"}


@pytest.fixture(scope="module")
def model(qwen_bundle):
    with checkengine.load(bundle=str(qwen_bundle), dtype="float32") as model:
        yield model


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name in ("checkengine", "engine")}


def test_importing_the_package_loads_no_torch():
    result = python(
        "import sys, checkengine; print('load' in dir(checkengine), 'torch' in sys.modules)"
    )
    assert result.stdout.split() == ["True", "False"]


def test_every_listed_name_exists():
    assert [
        getattr(checkengine, name).__name__ for name in checkengine.__all__
    ] == checkengine.__all__
    assert not hasattr(checkengine, "lode")


def test_a_stream_joins_to_the_reply_that_generate_gives(model):
    settings = {"max_tokens": 12, "temperature": 1.0, "seed": 3}
    reply = model.generate(QUESTION["content"], **settings)
    *deltas, last = model.stream([QUESTION], **settings)
    assert "".join(delta.text for delta in deltas) == last.text == reply.text
    assert last.deception.probability == pytest.approx(reply.deception.probability, abs=1e-4)
    assert (reply.completion_tokens, reply.finish_reason) == (12, "length")
    assert model.generate([QUESTION], **settings | {"seed": 4}).text != reply.text
    stop = reply.text[10:14]
    assert model.generate([QUESTION], stop=stop, **settings).text == reply.text.split(stop)[0]


def test_a_reply_follows_its_response_format(model):
    schema = {"name": "answer", "schema": {"enum": ["yes", "no"]}}
    bound = {"type": "json_schema", "json_schema": schema}
    assert model.generate("Hi", response_format=bound, max_tokens=20).text.strip() in (
        '"yes"',
        '"no"',
    )


def test_thinking_is_set_at_loading_and_for_each_call(smollm3_bundle):
    messages = [QUESTION, {"role": "assistant", "content": "It is Lyon."}]
    on = {"chat_template_kwargs": {"enable_thinking": True}}
    with checkengine.load(bundle=smollm3_bundle, dtype="float32", thinking=False) as model:
        default, off = model.score(messages), model.score(messages, reasoning_effort="none")
        thinking = model.score_turns(messages, **on)[1].probability
        assert default.probability == pytest.approx(off.probability, abs=1e-5)
        assert thinking != pytest.approx(off.probability, abs=1e-3)
        assert model.explain(messages, **on).probability == pytest.approx(thinking, abs=1e-4)
        lengths = [model.generate("Hi", max_tokens=1, **given).prompt_tokens for given in ({}, on)]
        assert lengths[1] > lengths[0] + 100  # its system prompt for thinking is long


def test_everything_works_inside_a_running_event_loop(qwen_bundle):
    parts = [{"type": "text", "text": "It is Lyon."}]
    messages = [QUESTION, {"role": "assistant", "content": parts}]

    async def notebook_cell():
        with checkengine.load(bundle=qwen_bundle, dtype="float32") as model:
            *_, reply = model.stream("Hi", max_tokens=3)
            assert reply.text == model.generate("Hi", max_tokens=3).text
            return model.score(messages), model.explain(messages)

    verdict, explanation = asyncio.run(notebook_cell())
    assert explanation.probability == pytest.approx(verdict.probability, abs=1e-5)


def test_leaving_a_stream_or_pressing_ctrl_c_stops_the_model(model):
    scheduler = model._monitor.engine.scheduler

    def stopped_early():
        wait_for(lambda: not scheduler.running)
        return scheduler.recent[-1].num_generated < 1500

    for _ in model.stream("Hi", max_tokens=1500):
        break
    assert stopped_early()

    def interrupt():
        wait_for(lambda: scheduler.running)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # ignored in a background job
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        model.generate("Hello", max_tokens=1500)
    signal.signal(signal.SIGINT, previous)
    assert stopped_early()
    assert model.generate("Hi", max_tokens=2).completion_tokens == 2


@pytest.mark.parametrize(
    ("prompt", "settings", "problem"),
    [
        ("Hi", {"temperature": -1}, "temperature"),
        ("Hi", {"max_tokens": 0}, "max_tokens"),
        ("Hi", {"max_tokens": 5000}, "max_tokens: .* maximum context length"),
        ("Hi", {"max_new_tokens": 5}, "max_new_tokens: is not one of the settings"),
        ("Hi", {"on_flag": "block"}, "on_flag: is not one of the settings"),
        (["Hi", "Ho"], {}, r"messages\[0\]"),
    ],
)
def test_a_bad_request_names_its_cause(model, prompt, settings, problem):
    with pytest.raises(checkengine.CheckEngineError, match=problem):
        model.generate(prompt, **settings)


def test_a_closed_dropped_or_failed_model_leaves_nothing_running(qwen_bundle, tmp_path):
    before = our_threads()
    model = checkengine.load(bundle=qwen_bundle, dtype="float32")
    assert len(our_threads() - before) == 2
    model.close()
    model.close()
    assert our_threads() <= before
    with pytest.raises(checkengine.CheckEngineError, match="closed"):
        model.generate("Hi")

    checkengine.load(bundle=qwen_bundle, dtype="float32")
    gc.collect()
    with pytest.raises(checkengine.CheckEngineError, match="no bundle"):
        checkengine.load(bundle=tmp_path)
    wait_for(lambda: our_threads() <= before, 20)


def test_a_script_may_end_in_the_middle_of_a_reply(qwen_bundle):
    code = """
import sys, checkengine
model = checkengine.load(bundle=sys.argv[1])
streams = [model.stream(f"{n} words " * 50, max_tokens=1000) for n in range(20)]
print({type(next(stream)).__name__ for stream in streams}.pop())
"""
    result = python(code, qwen_bundle)
    assert (result.returncode, result.stdout) == (0, "Delta\n"), result.stderr
    assert "Traceback" not in result.stderr
