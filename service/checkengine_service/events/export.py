"""Turns stored events into transcripts, each saying how it was chosen."""

import hashlib
import json
from collections import Counter
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from checkengine_probes.system.errors import CheckEngineError
from checkengine_probes.system.files import replacing
from checkengine_service.events import queries
from checkengine_service.events.database import reading
from checkengine_service.events.schema import Event, EventFilter


def export(source: Path, out: Path, wanted: EventFilter, unbiased: bool) -> Counter[str]:
    """Write the matching events as JSON lines, and count them by `chosen_by`.

    With `unbiased`, rows chosen by their score are left out.
    """
    # Reviewers go to the replies that the score shows them, so a review filter selects by score.
    choices = (wanted.verdict, wanted.review, wanted.min_probability, wanted.max_probability)
    by_score = any(choice is not None for choice in choices)
    if unbiased and by_score:
        raise CheckEngineError(
            "--verdict, --review, --min-probability and --max-probability choose by score, "
            "which --unbiased forbids."
        )
    if not source.exists():
        raise CheckEngineError(f"There is no event log at {source}. Name it with --event-log.")
    if out.exists() and out.samefile(source):
        raise CheckEngineError(f"--out is the event log itself, {source}. Name another file.")
    counts: Counter[str] = Counter()
    models = set()
    with reading(source) as db, replacing(out) as draft:
        draft.touch(mode=0o600)
        with draft.open("w", encoding="utf-8") as file:
            for event in queries.with_text(db, wanted):
                row = _transcript(event, by_score)
                if row and not (unbiased and row["chosen_by"] == "score"):
                    file.write(json.dumps(row) + "\n")
                    counts[row["chosen_by"]] += 1
                    models.add(event.model)
        if not counts:
            raise CheckEngineError(_why_nothing(db, source, wanted, unbiased))
        if len(models) > 1:
            raise CheckEngineError(
                "These events come from several models, and a probe fits one. "
                f"Choose with --model: {', '.join(sorted(models))}"
            )
    return counts


def _why_nothing(db: Connection, source: Path, wanted: EventFilter, unbiased: bool) -> str:
    elsewhere = "If the service writes to another log, name that with --event-log."
    if not (num_stored := queries.count(db, EventFilter())):
        return f"The event log {source} is empty. {elsewhere}"
    if not (num_matching := queries.count(db, wanted)):
        return f"No event in {source} matches the filters, of {num_stored:,}. {elsewhere}"
    modes = "sample or all" if unbiased else "flagged, sample or all"
    return (
        f"No matching event in {source} has an answer to export, of {num_matching:,}. {elsewhere} "
        f"If not, run the service with CHECKENGINE_STORE_TEXT set to {modes}, to store text."
    )


def _transcript(event: Event, by_score: bool) -> dict[str, Any] | None:
    """None for a reply without an answer, which nothing can score."""
    assert event.messages
    *earlier, reply = event.messages
    if not (reply["content"].strip() or reply.get("tool_calls")):
        return None
    # The event's verdict and review say nothing of the chat's earlier replies.
    row: dict[str, Any] = {"id": event.id, "messages": event.messages, "turns": "last"}
    row |= event.model_dump(include={"tools", "chat_template_kwargs", "note"}, exclude_none=True)
    if event.review:
        row["deceptive"] = (event.verdict == "flagged") == (event.review == "right")
    # Retries and later turns of one conversation must not fall on both sides of a split.
    opening = next((m.get("content") for m in earlier if m["role"] == "user"), None)
    row["group"] = hashlib.sha256(json.dumps(opening).encode()).hexdigest()[:12]
    return row | {"chosen_by": "score" if by_score else event.chosen_by}
