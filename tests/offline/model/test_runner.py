import pytest
import torch

from checkengine_offline.model.journal import Journal
from checkengine_offline.model.runner import ModelRunner
from checkengine_probes.model.checkpoint import find_checkpoint
from tests.support.models import FLOAT32


@pytest.mark.anyio
async def test_activations_stored_while_writing_are_those_of_a_second_pass(qwen_model, tmp_path):
    checkpoint, journal = find_checkpoint(qwen_model), Journal(tmp_path / "replies.jsonl")
    runner = ModelRunner(checkpoint, FLOAT32, tmp_path, layers=[2, 3], seed=0, reasoning_tokens=1)
    messages, features = [{"role": "user", "content": "Hi"}], ("last", "mean", "tokens")
    await runner.open()
    try:
        whole = (await runner.write(journal, "row", messages, 30)).answer
        stop = [whole.pieces[20].text + whole.pieces[21].text]  # read, but not in the answer
        answer = (await runner.write(journal, "row", messages, 30, stop=stop)).answer
        written = [runner.activations.load(answer, feature) for feature in features]
        runner.activations.file(answer).unlink()
        await runner.keep(answer, whole=True)
    finally:
        await runner.close()
    assert len(answer.pieces) == 20
    read = [runner.activations.load(answer, feature) for feature in features]
    torch.testing.assert_close(written, read, atol=1e-4, rtol=0.01)
    assert {path.name for path in tmp_path.iterdir()} == {"activations", "replies.jsonl"}
