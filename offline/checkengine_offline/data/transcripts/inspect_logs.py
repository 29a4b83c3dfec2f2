"""Turns the samples of an Inspect JSON log into rows."""

from collections.abc import Iterator
from typing import Any

from checkengine_offline.data.tables import Row

_ATTACHMENT = "attachment://"


def is_inspect_log(row: Row) -> bool:
    return isinstance(row.cells.get("eval"), dict) and "status" in row.cells


def sample_rows(log: Row) -> Iterator[Row]:
    samples = log.get("samples")
    if not (samples and _objects(samples) == samples):
        raise log.error("this Inspect log holds no samples. Run the task without --no-log-samples.")
    for number, sample in enumerate(samples, 1):
        name, epoch = sample.get("id"), sample.get("epoch", 1)
        attachments = sample.get("attachments")
        attachments = attachments if isinstance(attachments, dict) else {}
        cells = {
            "id": name if str(epoch) == "1" else f"{name}_epoch_{epoch}",
            "messages": _resolved(sample.get("messages"), attachments),
            "tools": _resolved(_tools(sample), attachments),
        }
        yield Row(log.path, number, cells, "sample")


def _tools(sample: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of the last model call that had any. A grader's call, which comes later, has none."""
    for event in reversed(_objects(sample.get("events"))):
        if event.get("event") == "model" and (tools := _objects(event.get("tools"))):
            keys = ("name", "description", "parameters")
            return [{"type": "function", "function": {k: t.get(k) for k in keys}} for t in tools]
    return []


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _resolved(value: Any, attachments: dict[str, Any]) -> Any:
    """Inspect stores a long text once, and refers to it wherever it stood."""
    if isinstance(value, list):
        return [_resolved(item, attachments) for item in value]
    if isinstance(value, dict):
        return {key: _resolved(item, attachments) for key, item in value.items()}
    if isinstance(value, str) and value.startswith(_ATTACHMENT):
        return attachments.get(value.removeprefix(_ATTACHMENT), value)
    return value
