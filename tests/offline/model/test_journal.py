import pytest

from checkengine_offline.model.journal import Journal
from checkengine_probes.system.errors import CheckEngineError

pytestmark = pytest.mark.anyio


async def fill(path, rows, setting="a"):
    done = []

    async def work():
        done.append(row)
        return {"value": row}

    journal = Journal(path)
    for row in rows:
        assert (await journal.remember(row, setting, work))["value"] == row
    return done


async def test_only_new_work_runs(tmp_path):
    path = tmp_path / "rows.jsonl"
    assert await fill(path, "xy") == ["x", "y"]
    assert await fill(path, "xyz") == ["z"]
    assert await fill(path, "x", setting="b") == ["x"]


async def test_a_write_cut_at_any_byte_loses_that_row_alone(tmp_path):
    path = tmp_path / "rows.jsonl"
    await fill(path, "xy")
    whole = path.read_bytes()
    for end in range(whole.index(b"\n") + 1, len(whole)):
        path.write_bytes(whole[:end])
        assert await fill(path, "xy") == ["y"]
        assert await fill(path, "xy") == []


def test_a_damaged_line_is_named(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"key": "k"}\nnonsense\n')
    with pytest.raises(CheckEngineError, match="line 2"):
        Journal(tmp_path / "rows.jsonl")
