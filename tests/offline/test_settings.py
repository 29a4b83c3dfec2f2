from dataclasses import replace
from pathlib import Path

from checkengine_offline.settings import RunSettings, local_folder
from checkengine_probes.engines import EngineOptions

USUAL = RunSettings("acme/chat-7b", Path("anywhere"))


def test_the_command_holds_no_secret_path_or_endpoint(tmp_path):
    arguments = {"hf_token": "hf_secret", "download_dir": "/srv/models", "quantization": "fp8"}
    settings = RunSettings(
        str(tmp_path),
        Path("/home/someone/run"),
        questions="/data/quiz.csv",
        transcripts=Path("/data/marks.jsonl"),
        judges=("local", "big@http://judge.internal/v1?key=secret"),
        layers=(3, 4),
        thinking=False,
        engine=EngineOptions("vllm", arguments=arguments),
    )
    assert settings.command == (
        f"checkengine train --model {tmp_path.name} --questions quiz.csv --transcripts marks.jsonl "
        "--judge local --judge big@URL --layer 3 --layer 4 --no-thinking --quantization fp8 "
        "--engine vllm"
    )


def test_every_setting_that_shapes_the_bundle_has_its_own_default_folder(tmp_path):
    tunes = [tmp_path / name / "checkpoint-500" for name in "ab"]
    for folder in tunes:
        folder.mkdir(parents=True)
    changes = [
        {},
        {"transcripts": Path("a/marks.jsonl")},
        {"transcripts": Path("b/marks.jsonl")},
        {"seed": 1},
        {"layers": (3,)},
        {"limit": 40},
        {"max_questions": 40},
        {"questions": "a/quiz.csv"},
        {"questions": "b/quiz.csv"},
        *({"model": str(folder)} for folder in tunes),
        {"reply_tokens": 8},
        {"thinking": True},
        {"engine": EngineOptions("vllm", arguments={"quantization": "fp8"})},
    ]
    folders = [replace(USUAL, **change).default_out for change in changes]
    assert len(set(folders)) == len(changes)
    assert folders[0] == Path("runs/chat-7b-default-builtin")
    assert replace(USUAL, engine=EngineOptions(device="cuda:1")).default_out == folders[0]
    assert replace(USUAL, untrue=("traffic/1",)).default_out == folders[0]
    assert replace(USUAL, model=f"{tunes[0]}/").default_out in folders


def test_a_local_model_s_folder_is_found_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    assert (local_folder("mine"), local_folder("acme/chat-7b")) == (str(tmp_path / "mine"), None)
