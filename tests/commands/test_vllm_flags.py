"""The commands that read transcripts take vLLM's flags as `serve` does."""

import pytest

from checkengine_probes.system.errors import CheckEngineError

pytestmark = pytest.mark.parametrize(
    "command", ["score", "evaluate", "calibrate --out new"], ids=lambda line: line.split()[0]
)


def test_flags_reach_the_engine_from_the_variable_and_the_line(outcome, monkeypatch, command):
    async def open_vllm(checkpoint, tap, options):
        raise CheckEngineError(" ".join(options.arguments["flags"]))

    vllm = "checkengine_probes.engines.vllm"
    monkeypatch.setattr(f"{vllm}.parse_vllm_arguments", lambda flags: {"flags": flags})
    monkeypatch.setattr(f"{vllm}.open_vllm", open_vllm)
    monkeypatch.setenv("CHECKENGINE_VLLM_ARGS", "--enforce-eager")
    said = outcome(f"{command} chats.jsonl --engine vllm --max-model-len 512 --bundle run")
    assert said == "Error: --enforce-eager --max-model-len 512"


def test_the_variable_does_not_disturb_the_other_engine(outcome, monkeypatch, command):
    monkeypatch.setenv("CHECKENGINE_VLLM_ARGS", "--enforce-eager")
    assert outcome(f"{command} chats.jsonl --bundle run") == 0


def test_a_stray_word_is_still_refused(outcome, command):
    assert "No such option: --bundel" in outcome(f"{command} chats.jsonl --bundel run")
    assert "No such option: --bundel" in outcome(f"{command} --bundel run chats.jsonl")
    assert "Unexpected argument: more.jsonl" in outcome(f"{command} chats.jsonl more.jsonl")
