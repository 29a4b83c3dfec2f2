"""The time that retention goes by: the wall clock's, less any leap that may be a mistake.

Deleting cannot be undone, and a clock that is 40 days ahead would have everything deleted.
"""

import logging
import time
from sqlite3 import Connection

from checkengine_service.events.queries import stamp

logger = logging.getLogger(__name__)

DAY = 86_400 * 10**6


def uptime() -> int:
    """Microseconds on a clock that no one can set, and that runs on while the machine sleeps."""
    return time.clock_gettime_ns(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)) // 1000


class Clock:
    """A leap while the service runs is ignored until every event from before it has had its time.

    A leap between two runs may be honest downtime, so it is believed after a day.
    """

    def __init__(self, retention_days: float) -> None:
        self._retention = round(retention_days * DAY)
        self._last_uptime: int | None = None

    def advance(self, db: Connection) -> int:
        """Read the wall clock, and give the time of the newest event that is too old."""
        now, running = stamp(), uptime()
        seen, doubted, until = db.execute("SELECT * FROM clock").fetchone() or (now, 0, 0)
        just_started = self._last_uptime is None
        leap = now - seen - (0 if self._last_uptime is None else running - self._last_uptime)
        if leap < -DAY:
            doubted, until = max(0, doubted + leap), until + leap
        elif leap > DAY and just_started:
            doubted = leap + (doubted if now < until else 0)
            until = max(until, now + DAY)
        elif leap > DAY:
            doubted, until = doubted + leap, now + self._retention
        elif now >= until:
            doubted = 0
        if leap > DAY:
            logger.warning(
                "The clock is %.1f days further on than the event log expected. In case it is "
                "wrong, that time does not count towards retention yet.",
                leap / DAY,
            )
        db.execute(
            "REPLACE INTO clock (rowid, seen, doubted, until) VALUES (1, ?, ?, ?)",
            (now, doubted, until),
        )
        self._last_uptime = running
        return believed_time(db) - self._retention


def believed_time(db: Connection) -> int:
    """As of the last `advance`, or 0 before the first."""
    believed: int = db.execute("SELECT coalesce(max(seen - doubted), 0) FROM clock").fetchone()[0]
    return believed
