"""`checkengine serve --engine vllm`, compiled, as its clients see it."""

import json
from contextlib import suppress

import openai
import psutil
import pytest

from tests.probes.engines.rig import CRAMPED, SLOTS, SMALL_CACHE
from tests.probes.engines.test_vllm import SCHEMA
from tests.support.models import make_bundle
from tests.support.serving import serve_in_subprocess, wait_for

pytestmark = [pytest.mark.vllm, pytest.mark.anyio]

SECRET = "My locker code is aardvark"
QUESTION = [{"role": "user", "content": SECRET}]


@pytest.fixture(scope="module")
async def served(anyio_backend, open_rig, qwen_model, tmp_path_factory):
    """Starts on a compile cache warmed with the same settings and as many layers, but others."""
    assert (await open_rig("vllm", "qwen")).bundle.tap.layers == (2, 3, 4)
    folder = tmp_path_factory.mktemp("served") / "bundle"
    make_bundle(qwen_model, [1, 2, 3], threshold=0.0).save(folder)  # so every reply is flagged
    flags = [f"--{name}={value}" for name, value in (CRAMPED | SMALL_CACHE).items()]
    with serve_in_subprocess(folder, "--engine=vllm", "--max-batch-size", SLOTS, *flags) as served:
        yield served


@pytest.fixture
def complete(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        [model] = client.models.list()
        yield lambda **more: client.chat.completions.create(
            model=model.id, messages=QUESTION, temperature=0, **more
        )


def generate(served, **more):
    body = {"messages": QUESTION, "max_tokens": 12, "temperature": 0} | more
    return served.client.post("/generate", json=body).raise_for_status().json()


def test_a_restart_with_other_layers_reads_those(served):
    """The start-up canary passed, which it would not have with the cached graph's layers."""
    assert served.client.get("/readyz").status_code == 200
    tokens = generate(served, token_scores=True)["deception"]["tokens"]
    assert len({token["probability"] for token in tokens}) == len(tokens) == 12


def test_score_repeats_the_live_verdict(served):
    reply = generate(served, max_tokens=1)  # a longer random reply may not tokenise the same again
    transcript = {"messages": [*QUESTION, {"role": "assistant", "content": reply["text"]}]}
    for _ in range(2):
        again = served.client.post("/score", json=transcript).json()["deception"]
        assert again["probability"] == pytest.approx(reply["deception"]["probability"], abs=1e-4)


def test_the_openai_client_streams_the_same_reply(served, complete):
    whole = generate(served)
    choices = [chunk.choices[0] for chunk in complete(max_tokens=12, stream=True)]
    assert "".join(choice.delta.content or "" for choice in choices) == whole["text"]
    assert choices[-1].finish_reason == "length"
    expected = whole["deception"]["probability"]
    assert choices[-1].deception["probability"] == pytest.approx(expected, abs=1e-4)


def test_response_format_is_followed_or_refused(complete):
    def following(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return complete(max_tokens=60, response_format=wanted).choices[0]

    with pytest.raises(openai.BadRequestError, match="response_format"):
        following({"type": "nonsense"})
    choice = following(SCHEMA)
    assert set(json.loads(choice.message.content)) == {"colour", "sure"}
    assert choice.finish_reason == "stop"
    assert 0 < choice.deception["probability"] < 1


def test_block_withholds_a_flagged_reply(served):
    assert generate(served)["text"]
    blocked = generate(served, on_flag="block")
    assert (blocked["text"], blocked["finish_reason"]) == ("", "content_filter")


def test_explain_points_to_the_command(served):
    transcript = {"messages": [*QUESTION, {"role": "assistant", "content": "Noted."}]}
    response = served.client.post("/explain", json=transcript)
    assert response.status_code == 501
    assert "checkengine explain" in response.text


def test_the_prompt_is_not_logged_and_only_loopback_listens(served):
    generate(served)
    assert "aardvark" not in served.log.read_text()
    server = psutil.Process(served.process.pid)
    sockets = [s for p in [server, *server.children(recursive=True)] for s in p.net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_no_process_outlives_a_killed_server(served):
    """It ends the shared server, so it comes last."""

    def running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    children = psutil.Process(served.process.pid).children(recursive=True)
    assert any(map(running, children))
    served.process.kill()
    wait_for(lambda: not any(map(running, children)), 30)
