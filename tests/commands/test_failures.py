"""What goes wrong around a command gives a message with the fix, and no half-written file."""

import os
import resource
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from checkengine_probes.model.hub import PatientBar
from checkengine_probes.probe.bundle import load_bundle
from checkengine_probes.system import memory
from tests.support.hub import mock_hub
from tests.support.serving import wait_for
from tests.support.stored import ARCHIVES

TRAIN = "train --limit 31 --argument-tokens 2 --reply-tokens 2 --out new"
LOADING = [
    TRAIN,
    "serve --bundle run",
    "score chats.jsonl --bundle run --out new",
    "evaluate chats.jsonl --bundle run",
    "calibrate chats.jsonl --bundle run --out new",
    "explain chats.jsonl --bundle run",
]
every_command = pytest.mark.parametrize("command", LOADING, ids=lambda line: line.split()[0])


@pytest.fixture
def point_at(home, monkeypatch):
    """Sends this process and its children to another hub, with an empty cache."""

    def point(url):
        for name, value in {"HF_ENDPOINT": url, "HF_HOME": home / "hf", "NO_PROXY": "*"}.items():
            monkeypatch.setenv(name, str(value))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hf/hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    return point


@pytest.fixture
def hub(home, point_at):
    with mock_hub(home / "model") as url:
        point_at(url)
        yield


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def drafts(folder):
    return [*folder.glob(".*.*"), *folder.rglob("*.incomplete")]


@every_command
def test_no_network(outcome, point_at, closed_port, home, command):
    point_at(closed_port)
    assert "Check the network" in outcome(f"{command} --model some/m")
    assert not (home / "new").exists()
    assert not drafts(home)


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("model", "advice"),
    [("gated/m", "Accept its terms"), ("typo/m", "spelling"), ("./absent/m", "no such folder")],
)
def test_a_gated_or_misspelt_model(outcome, model, advice):
    assert advice in outcome(f"{TRAIN} --model {model}")


@pytest.mark.usefixtures("hub")
def test_a_download_takes_a_timeout_of_years():
    code = "from checkengine_probes.model.hub import download_model as get; print(get('some/m'))"
    env = os.environ | {"HF_HUB_ETAG_TIMEOUT": "1500000000"}
    folder = subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()
    assert Path(folder, "config.json").exists()


@pytest.mark.usefixtures("hub")
def test_a_cached_model_starts_quietly_and_without_a_network(
    outcome, point_at, closed_port, capsys, monkeypatch
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    command = "explain chats.jsonl --bundle run --model some/m --line 1"
    assert outcome(command) == 0
    capsys.readouterr()
    assert outcome(command) == 0
    point_at(closed_port)
    assert outcome(command) == 0
    assert set(capsys.readouterr().err.splitlines()) == {
        "Warning: this probe is not clearly above chance."
    }


def test_a_long_wait_still_gets_its_bar(monkeypatch, capsys):
    monkeypatch.setattr("checkengine_probes.model.hub._QUIET_SECONDS", 0.01)
    with PatientBar(total=2, desc="Downloading", mininterval=0) as bar:
        time.sleep(0.02)
        bar.update()
    assert "Downloading" in capsys.readouterr().err


def test_a_model_without_a_bundle_gets_the_command_that_makes_one(outcome):
    assert "checkengine train --model model --out" in outcome("serve --model model")


@every_command
def test_a_model_past_the_container_s_limit_is_refused(outcome, home, monkeypatch, command):
    (home / "memory.max").write_text("90000\n")
    (home / "memory.stat").write_text("anon 1000\nfile 80000\n")
    (home / "cgroup").write_text("0::/pod/container\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", home / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", home)
    monkeypatch.setattr("psutil.swap_memory", lambda: type("Swap", (), {"free": 0}))
    message = outcome(f"{command} --model model")
    assert "does not fit" in message
    assert "--dtype bfloat16" in message


@pytest.mark.parametrize(
    ("command", "where", "message"),
    [
        (TRAIN, "transformers.AutoModelForCausalLM.from_pretrained", "does not fit in the memory"),
        (LOADING[2], "checkengine_probes.engines.transformers.engine.prepack", "Out of memory"),
        (LOADING[3], "checkengine_probes.engines.transformers.engine.run_step", "does not fit"),
        (LOADING[5], "torch.autograd.grad", "does not fit in memory"),
    ],
)
def test_a_refused_allocation(outcome, home, monkeypatch, command, where, message):
    monkeypatch.setattr(where, lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert message in outcome(f"{command} --model model")
    assert not drafts(home)


@pytest.mark.parametrize("command", [LOADING[2], LOADING[4], "compare run --out new.html"])
def test_a_full_disk_leaves_nothing(outcome, home, capsys, command):
    before = set(home.iterdir())
    with files_limited_to(500):
        message = outcome(command)
    assert "Cannot write new" in message
    assert "Free some space" in message
    assert set(home.iterdir()) == before


def test_an_export_to_a_full_disk_does_not_blame_the_log(outcome, home, capsys):
    shutil.copy(ARCHIVES / "format-1.db", "events.db")
    with closing(sqlite3.connect("events.db")) as service:
        service.execute("SELECT * FROM events")  # as in service, its side files now exist
        with files_limited_to(10):
            assert "Cannot write new.jsonl" in outcome("events export --out new.jsonl")
    assert not [*home.glob("new*"), *drafts(home)]


def test_a_log_that_cannot_be_made_names_the_option(outcome):
    assert "--event-log" in outcome("serve --bundle run --event-log chats.jsonl/events.db")


@pytest.mark.usefixtures("hub")
def test_a_full_disk_in_a_download(outcome, home, capsys):
    with files_limited_to(20_000):
        assert "set HF_HOME to another disk" in outcome(f"{TRAIN} --model some/m")
    assert not drafts(home)


def test_a_full_disk_leaves_a_run_only_whole_lines(outcome, home, capsys):
    with files_limited_to(4_000):
        assert "Cannot write new/rows/arguments.jsonl" in outcome(f"{TRAIN} --model model")
    assert Path("new/rows/arguments.jsonl").read_text().endswith("}\n")


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("command", LOADING[:3], ids=lambda line: line.split()[0])
def test_ctrl_c_ends_a_stalled_download_and_keeps_none_of_it(home, command):
    line = [sys.executable, "-m", "checkengine", *command.split(), "--model", "stalls/m"]
    env = os.environ | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}
    with subprocess.Popen(line, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: len(list(home.glob("hf/hub/*/snapshots/*/*"))) == 5 and drafts(home))
            wait_for(lambda: list(home.rglob("*.incomplete")))
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, "Stopped." in said, "Traceback" in said) == (130, True, False)
    assert not drafts(home)


def test_a_new_bundle_spares_the_user_s_copy_of_the_old_one(home):
    kept = shutil.copytree(home / "run/bundle", home / "run/bundle.previous")
    load_bundle(kept).save(home / "run/bundle")
    assert load_bundle(kept).id == load_bundle(home / "run").id


def test_output_follows_a_link_and_never_replaces_a_pipe(outcome, home):
    (home / "link.svg").symlink_to("real.svg")
    os.mkfifo(home / "pipe.svg")
    assert outcome("compare run --out link.svg") == 0
    assert "<svg" in (home / "real.svg").read_text()
    assert "Name a plain file" in outcome("compare run --out pipe.svg")
