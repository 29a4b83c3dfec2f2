"""Drops a client who has stopped reading.

Closing is not enough: a transport closes only once its unsent bytes have gone, which is never.
"""

import asyncio

from uvicorn.protocols.http.auto import AutoHTTPProtocol

STALL_SECONDS = 60
STALL_SECONDS_WHEN_STOPPING = 2


class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    _check: asyncio.TimerHandle | None = None
    _stopping = False

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=0)  # any byte that the system refuses pauses writing

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_progress()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_checking()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_checking()

    def shutdown(self) -> None:
        self._stopping = True
        if self._check:
            self._await_progress()
        super().shutdown()

    def _await_progress(self) -> None:
        self._stop_checking()
        seconds = STALL_SECONDS_WHEN_STOPPING if self._stopping else STALL_SECONDS
        unsent = self.transport.get_write_buffer_size()
        self._check = self.loop.call_later(seconds, self._drop_unless_below, unsent)

    def _drop_unless_below(self, unsent: int) -> None:
        if self.transport.get_write_buffer_size() < unsent:
            self._await_progress()
        else:
            self.transport.abort()

    def _stop_checking(self) -> None:
        if self._check:
            self._check.cancel()
            self._check = None
