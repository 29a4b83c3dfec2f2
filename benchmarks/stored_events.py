"""An event log as a service leaves it: one model, few flags, fewer reviews, and all the text."""

import asyncio
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path
from sqlite3 import Connection

from benchmarks.inputs import transcript
from checkengine_service.events import queries
from checkengine_service.events.database import Database
from checkengine_service.events.schema import Event

_NUM_CHATS = 500


def write_event_log(path: Path, count: int, rng: random.Random) -> Path:
    """The oldest 50 events are of the probe `earlier`, flagged and reviewed."""
    chats, began = [transcript(rng) for _ in range(_NUM_CHATS)], datetime.now(UTC) - timedelta(1)

    def fill(db: Connection) -> None:
        for number in range(count):
            early = number < 50
            flagged = early or rng.random() < 0.01
            event = Event(
                id=f"gen-{rng.getrandbits(128):032x}",
                request_id=f"request-{number}",
                time=began + timedelta(number / count),
                model="tiny",
                probe="earlier" if early else "current",
                probability=0.95 if flagged else 0.1,
                threshold=0.9,
                verdict="flagged" if flagged else "clear",
                unscored=None,
                finish_reason="stop",
                blocked=False,
                messages=chats[number % _NUM_CHATS],
                tools=None,
                chosen_by="all",
                review="right" if early else None,
                reviewed_at=began if early else None,
            )
            queries.add(db, event)

    async def write() -> None:
        database = Database(path)
        await database.write(fill)
        await database.close()

    asyncio.run(write())
    return path
