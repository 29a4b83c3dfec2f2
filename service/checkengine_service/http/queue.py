"""Bounds the work that waits, and shares that bound fairly between keys."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from checkengine_service.http.errors import try_later


@dataclass(eq=False)
class Ticket:
    """A place for one piece of work. It counts as waiting until `has_begun` says otherwise."""

    key: str
    has_begun: Callable[[], bool] = lambda: False


class Queue:
    """One key may fill it. Others are then still admitted, up to an equal share each."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.tickets: set[Ticket] = set()

    def waiting(self) -> Counter[str]:
        return Counter(ticket.key for ticket in self.tickets if not ticket.has_begun())

    def admit(self, key: str, count: int = 1) -> AbstractContextManager[list[Ticket]]:
        """Places in the queue, or a 429. A key with nothing waiting is never refused."""
        waiting = self.waiting()
        is_full = waiting.total() + count > self.limit
        if is_full and waiting[key] and waiting[key] + count > self.limit / len(waiting):
            message = f"The queue is full, and holds {waiting[key]} of this key's requests."
            raise try_later(429, message, "queue_full")
        return self.hold(key, count)

    @contextmanager
    def hold(self, key: str, count: int = 1) -> Iterator[list[Ticket]]:
        """Places whatever the limit, for work that something else has admitted."""
        tickets = [Ticket(key) for _ in range(count)]
        self.tickets.update(tickets)
        try:
            yield tickets
        finally:
            self.tickets.difference_update(tickets)
