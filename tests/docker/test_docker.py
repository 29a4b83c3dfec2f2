"""What can be checked of the deployment files without a Docker engine."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

from checkengine.cli import app
from tests.support.outside import program
from tests.support.servers import DOCKER, ROOT
from tests.support.serving import serve_in_subprocess


def compose(*variants, **variables):
    names = ["docker-compose.yml", *(f"docker-compose.{name}.yml" for name in variants)]
    command = [program("docker-compose"), "--env-file", os.devnull]
    command += [*(f"--file={ROOT / name}" for name in names), "config", "--format", "json"]
    env = {"PATH": os.environ["PATH"], "HOME": os.environ.get("HOME", "/")} | variables
    return json.loads(subprocess.check_output(command, env=env))["services"]


@pytest.mark.parametrize("variants", [(), ("gpu",), ("offline",), ("gpu", "offline")], ids=str)
def test_compose_is_valid_pinned_and_private(variants, tmp_path):
    services = compose(*variants, MODEL_DIR=str(tmp_path))
    assert set(services) == {"checkengine", "redis", "prometheus", "alertmanager", "grafana"}
    assert "ports" not in services["redis"]
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")
        if build := service.get("build"):
            dockerfile = (ROOT / build["dockerfile"]).read_text()
            assert re.search(r"^FROM \S+:v?\d+\.\d+\.\d+", dockerfile, re.M)
            assert re.search(r"^USER [1-9](?s:.*)^HEALTHCHECK ", dockerfile, re.M)
        else:
            assert re.search(r":v?\d+\.\d+\.\d+", service["image"])
            assert service["healthcheck"]["test"]

    options = typer.main.get_command(app).commands["serve"].params
    known = {f"CHECKENGINE_{option.name.upper()}" for option in options}
    others = {"HF_TOKEN", "HF_HUB_OFFLINE", "CHECKENGINE_VLLM_ARGS"}
    assert set(services["checkengine"]["environment"]) - known <= others


@pytest.mark.parametrize("name", ["Dockerfile", "Dockerfile.gpu"])
def test_an_image_has_the_project_s_python(name):
    version = (ROOT / ".python-version").read_text().strip()
    assert f"\nFROM python:{version}." in (DOCKER / name).read_text()


def test_composes_settings_serve_a_local_folder_offline(qwen_model, qwen_bundle, redis_server):
    given = compose("offline", MODEL_DIR=qwen_model)["checkengine"]["environment"]
    env = {name: value for name, value in given.items() if value is not None}
    env |= {"CHECKENGINE_MODEL": qwen_model, "CHECKENGINE_REDIS_URL": redis_server.url}
    check = [sys.executable, DOCKER / "healthcheck.py"]
    with serve_in_subprocess(qwen_bundle, env=env) as served:
        port = {"CHECKENGINE_PORT": str(served.port)}
        assert subprocess.run(check, env=os.environ | port, check=False).returncode == 0
        reply = served.client.post("/generate", json={"prompt": "Hi", "max_tokens": 3}).json()
        assert served.client.get("/events", headers={"Host": "site.example"}).status_code == 403
    assert [(e["id"], e["messages"]) for e in redis_server.events()] == [(reply["id"], None)]
    assert subprocess.run(check, env=os.environ | port, check=False).returncode == 1


def test_the_gpu_start_trains_once_for_each_model(tmp_path):
    stand_in = tmp_path / "checkengine"
    stand_in.write_text(
        '#!/bin/sh\necho "$*" ${CHECKENGINE_BUNDLE:-}\n[ "$1" = train ] || exit 0\n'
        '[ "$3" != broken ] && mkdir -p "$7/bundle" && touch "$7/bundle/manifest.json"\n'
    )
    stand_in.chmod(0o700)

    def start(model, **more):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CHECKENGINE_MODEL": model} | more
        command = ["sh", DOCKER / "train-and-serve.sh", "-x"]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, check=False)
        return done.stdout.decode().splitlines()

    serve = "vllm serve -x runs/a_b/bundle"
    assert start("a/b") == ["train --model a/b --engine vllm --out runs/a_b", serve]
    assert start("a/b") == [serve]
    assert start("broken") == ["train --model broken --engine vllm --out runs/broken"]
    assert start("c", CHECKENGINE_BUNDLE="/mine") == ["vllm serve -x /mine"]
    assert start("")[0].startswith("train --model Qwen/Qwen2.5-7B-Instruct ")


def test_on_a_gpu_a_bundle_names_its_own_model_and_flags_reach_vllm():
    assert "CHECKENGINE_MODEL" not in (DOCKER / "Dockerfile.gpu").read_text()
    default = compose("gpu", CHECKENGINE_BUNDLE="/data/mine")["checkengine"]
    assert default["environment"].get("CHECKENGINE_MODEL") is None
    assert default["command"][2:] == ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    given = {"NUM_GPUS": "2", "CHECKENGINE_VLLM_ARGS": "-q fp8", "VLLM_SERVE_ARGS": ""}
    service = compose("gpu", **given)["checkengine"]
    assert service["environment"]["CHECKENGINE_VLLM_ARGS"] == "--tensor-parallel-size 2 -q fp8"
    assert service["command"][2:] == []


def test_the_dashboard_is_current_and_its_data_source_is_provisioned():
    grafana = DOCKER / "grafana"
    stored = (grafana / "dashboards/checkengine.json").read_text()
    assert stored == runpy.run_path(str(grafana / "dashboard.py"))["build"]()
    provisioned = yaml.safe_load((grafana / "provisioning/datasources/checkengine.yml").read_text())
    sources = [{"type": s["type"], "uid": s["uid"]} for s in provisioned["datasources"]]
    assert all(panel["datasource"] in sources for panel in json.loads(stored)["panels"])
    providers = yaml.safe_load((grafana / "provisioning/dashboards/checkengine.yml").read_text())
    mounts = {volume["target"]: volume["source"] for volume in compose()["grafana"]["volumes"]}
    assert mounts[providers["providers"][0]["options"]["path"]] == str(grafana / "dashboards")
    for folder in (grafana / "provisioning").iterdir():
        assert mounts[f"/etc/grafana/provisioning/{folder.name}"] == str(folder)


def test_grafana_fetches_nothing_as_it_starts():
    settings = compose()["grafana"]["environment"]
    assert settings["GF_PLUGINS_PREINSTALL_DISABLED"] == "true"
    for name in ("REPORTING_ENABLED", "CHECK_FOR_UPDATES", "CHECK_FOR_PLUGIN_UPDATES"):
        assert settings[f"GF_ANALYTICS_{name}"] == "false"
