"""What `checkengine vllm serve` refuses to start with, and what it makes of its flags."""

from dataclasses import replace

import pytest
from starlette.datastructures import Headers
from typer.testing import CliRunner

from checkengine.cli import app
from checkengine_probes.engines.vllm import import_vllm
from checkengine_probes.probe.bundle import load_bundle
from checkengine_probes.system.errors import CheckEngineError
from checkengine_service.http.access import identify_caller
from tests.service.plugin.servers import FLAGS

pytestmark = pytest.mark.vllm


@pytest.fixture
def start(qwen_model, qwen_bundle, tmp_path, monkeypatch):
    """Runs the command in this process, where serving is the end of it. Gives what it raised."""
    import_vllm()
    from checkengine_probes.engines.vllm.server.launch import VllmServer

    async def serve(*_):
        raise CheckEngineError("It served.")

    monkeypatch.setattr(VllmServer, "serve", serve)

    def start(*flags, **env):
        ours = [f"--bundle={qwen_bundle}", f"--event-log={tmp_path}/events.db", "--port=0"]
        arguments = ["vllm", "serve", qwen_model, *FLAGS, *ours, *map(str, flags)]
        return CliRunner().invoke(app, arguments, env=env).exception

    return start


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--grpc", "--grpc cannot"),
        ("--api-server-count=2", "--api-server-count cannot"),
        ("--trust-request-chat-template", "--trust-request-chat-template cannot"),
        ("--chat-template={{messages}}", "--chat-template cannot"),
        ("-pp 2", "--pipeline-parallel-size cannot"),
        ("--scheduler-cls=mine.Scheduler", "--scheduler-cls cannot"),
        ("--quantization=fp8", "trained with quantisation none"),
        ("--no-such-flag", "--no-such-flag"),
        ("--enable-auto-tool-choice", "requires --tool-call-parser"),
        ("--enable-auto-tool-choice --tool-call-parser=nope", "invalid tool call parser"),
        ("--adapter-bundle=mine", "NAME=DIR"),
        ("--adapter-bundle=mine=folder", "--lora-modules mine="),
        ("--spec-method=ngram_gpu --spec-tokens=2", "ngram_gpu"),
    ],
)
def test_what_would_bypass_the_probe_is_refused_by_name(start, flags, cause):
    error = start(*flags.split())
    assert isinstance(error, CheckEngineError)
    assert cause in str(error)


@pytest.mark.parametrize("variable", ["VLLM_SERVER_DEV_MODE", "VLLM_USE_RUST_FRONTEND"])
def test_so_is_such_a_variable(start, variable):
    assert f"{variable} cannot be set" in str(start(**{variable: "1"}))


def test_an_image_s_open_host_needs_a_key(start):
    assert "CHECKENGINE_API_KEY" in str(start("--host=0.0.0.0", CHECKENGINE_HOST="0.0.0.0"))


def test_another_models_bundle_is_refused(start, r1_bundle):
    assert "trained with other weights" in str(start(f"--bundle={r1_bundle}"))
    adapter = ["--enable-lora", "--lora-modules=mine=folder", f"--adapter-bundle=mine={r1_bundle}"]
    assert "another shape or chat template" in str(start(*adapter))


def test_it_does_not_serve_after_a_failed_canary(start, qwen_bundle, tmp_path):
    bundle = load_bundle(qwen_bundle)
    flipped = {**bundle.tensors, "serving.weight": -bundle.tensors["serving.weight"]}
    replace(bundle, tensors=flipped).save(tmp_path / "flipped")
    assert "The canary failed" in str(start(f"--bundle={tmp_path / 'flipped'}"))


@pytest.fixture
def settings_of(start, monkeypatch):
    """The service's settings and vLLM's, with nothing started."""
    from checkengine_service.plugin import startup

    seen = []

    async def note(service, arguments, *_):
        seen.append((service.settings, arguments.namespace))
        await service.close()

    monkeypatch.setattr(startup, "serve_with_plugin", note)

    def settings_of(*flags, **env):
        assert start(*flags, **env) is None
        return seen.pop()

    return settings_of


def test_without_keys_anyone_may_generate_but_only_loopback_reads_events(settings_of):
    def access(*flags):
        settings, _ = settings_of(*flags)
        return identify_caller(settings, Headers()).reads_events

    assert access()
    assert not access("--host=0.0.0.0")
    assert access("--host=0.0.0.0", "--allow-no-key")


def test_our_variables_are_defaults_for_vllms_flags(settings_of):
    env = {"CHECKENGINE_API_KEY": "a,b", "CHECKENGINE_DRAIN_SECONDS": "7"}
    env |= {"CHECKENGINE_VLLM_ARGS": "--seed 3 --max-model-len 64"}
    settings, theirs = settings_of("--api-key", "c,d", "e", **env)
    assert settings.api_key == ("a", "b", "c,d", "e")
    assert (theirs.shutdown_timeout, theirs.seed, theirs.max_model_len) == (7, 3, 512)
