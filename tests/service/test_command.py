"""`checkengine serve` as a process."""

import os
import socket
import subprocess
import sys

import pytest
import typer.main

from checkengine.cli import app
from checkengine_service.settings.operations import OperationsSettings
from checkengine_service.settings.server import ServerSettings
from tests.service.calls import bearer, joined, open_stream
from tests.support.serving import chunks_of, serve_in_subprocess, wait_for


def failure(tmp_path, *arguments):
    """What a start that must fail prints."""
    command = [sys.executable, "-m", "checkengine", "serve", *map(str, arguments)]
    env = os.environ | {"CHECKENGINE_PORT": "0", "CHECKENGINE_EVENT_LOG": str(tmp_path / "log.db")}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def test_it_is_set_up_by_variables_logs_no_text_and_drains_on_sigterm(smollm3_bundle):
    env = {"CHECKENGINE_API_KEY": "hunter2, other", "CHECKENGINE_SERVED_MODEL_NAME": "mine"}
    env |= {"CHECKENGINE_NAMED_KEY": "shop=a,desk=b", "CHECKENGINE_THINKING": "false"}
    with serve_in_subprocess(smollm3_bundle, "--drain-seconds", 300, env=env) as served:
        assert served.client.get("/readyz").is_success
        assert served.client.get("/probe").status_code == 401
        assert served.client.get("/key", headers=bearer("b")).json()["name"] == "desk"
        served.client.headers["Authorization"] = "Bearer hunter2"
        assert served.client.get("/probe").json()["thinking"]["default"] is False
        assert served.client.post("/generate", json={"prompt": ["flamingo"]}).status_code == 400
        with open_stream(served, "flamingo", max_tokens=600, model="mine") as response:
            chunks = chunks_of(response.iter_lines())
            first = [next(chunks) for _ in range(5)]
            served.process.terminate()
            wait_for(lambda: "Waiting for connections" in served.log.read_text())
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", served.port))
            *_, last = chunks
        assert last["usage"]["completion_tokens"] == 600
        assert last["deception"]["probability"] is not None
        assert served.process.wait(60) == 0
        log = served.log.read_text()
    assert ("POST /generate" in log, "/readyz" in log) == (True, False)
    assert not any(text in log for text in ("flamingo", "hunter2", joined(first), "Traceback"))


def test_a_failed_load_ends_with_its_message(tmp_path):
    assert "Error: There is no bundle at" in failure(tmp_path, "--bundle", tmp_path / "missing")


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in failure(tmp_path, "--port", port)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "--allow-no-key"),
        (["--api-key", ""], "--api-key is empty"),
        (["--named-key", "hunter2"], "--named-key: must be NAME=KEY"),
        (["--max-queue", "0"], "--max-queue: Input should be greater than 0"),
        (["--tensor-parallel-size", "2"], "need --engine vllm"),
    ],
)
def test_bad_options_are_refused(tmp_path, arguments, message):
    assert message in failure(tmp_path, *arguments)


def test_every_setting_is_an_option():
    options = {option.name for option in typer.main.get_command(app).commands["serve"].params}
    assert options >= {*ServerSettings.model_fields, *OperationsSettings.model_fields}
