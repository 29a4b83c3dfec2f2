import pytest

from checkengine_offline.concurrency import count_tokens, for_each


@pytest.mark.anyio
async def test_a_stage_s_bar_counts_its_own_tokens(capsys):
    async def work(number):
        count_tokens(number)

    count_tokens(1)  # outside any stage
    await for_each("First", [1000, 234], work)
    await for_each("Second", [7], work)
    first, second = capsys.readouterr().err.split("Second", 1)
    assert ("1,234 tokens" in first, ", 7 tokens" in second) == (True, True)
