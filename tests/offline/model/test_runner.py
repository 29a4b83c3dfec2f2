from dataclasses import replace

import pytest
import torch

from checkengine_offline.concurrency import together
from checkengine_offline.model.journal import Journal
from checkengine_offline.model.runner import ModelRunner
from checkengine_probes.model.checkpoint import find_checkpoint
from tests.support.chats import user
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


@pytest.mark.anyio
async def test_an_answer_finds_its_reasoning_cached_however_many_rows_wait(r1_model, tmp_path):
    options, journal = replace(FLOAT32, max_batch_size=2), Journal(tmp_path / "replies.jsonl")
    settings = {"layers": [2], "seed": 0, "reasoning_tokens": 80, "thinking": True}
    runner = ModelRunner(find_checkpoint(r1_model), options, tmp_path, **settings)
    await runner.open()
    scheduler = runner.engine.scheduler
    scheduler.max_extra_bytes = 4 * 128 * 2**11  # four of these rows' caches, of twelve
    scheduler.speculates, before = False, scheduler.num_scheduled_tokens
    try:
        written = await together(
            *(runner.write(journal, row, [user(f"{row}?")], 2) for row in "abcdefghijkl")
        )
    finally:
        await runner.close()
    assert sum(row.reasoning_cut_off for row in written) > 8  # so most reasoned at length
    assert scheduler.num_scheduled_tokens - before <= sum(len(row.answer.ids) for row in written)
