"""Holds the threads that wait for a background thread, for as long as that one captures a CUDA graph."""

import asyncio
import contextlib
import threading
import time
import weakref
from collections.abc import Iterator

from megawatt.runtime.threads import why_thread_unsafe

POLL_SECONDS = 0.005  # the longest that a waiting thread may go without passing the gate
_MAX_WAIT_SECONDS, _BACKOFF_SECONDS = 0.1, 2.0


class CaptureGate:
    """Threads that wait for results call `pass_through` often. An event loop is made to, if it has been noted."""

    def __init__(self) -> None:
        self._is_open, self._loops = threading.Event(), weakref.WeakSet[asyncio.AbstractEventLoop]()
        self._is_open.set()
        self._next_attempt = 0.0

    def pass_through(self) -> None:
        self._is_open.wait()  # with no timeout, which is what `why_thread_unsafe` takes to be capture-safe

    def note_event_loop(self) -> None:
        with contextlib.suppress(RuntimeError):  # this thread runs none
            self._loops.add(asyncio.get_running_loop())

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Waits briefly for the other threads to stop. Some may not, so the caller must still check."""
        self._is_open.clear()
        try:
            if (start := time.monotonic()) >= self._next_attempt:
                for loop in list(self._loops):
                    with contextlib.suppress(RuntimeError):  # it has been closed
                        loop.call_soon_threadsafe(self.pass_through)
                while why_thread_unsafe() is not None:
                    if time.monotonic() > start + _MAX_WAIT_SECONDS:
                        self._next_attempt = start + _BACKOFF_SECONDS
                        break
                    time.sleep(POLL_SECONDS / 10)
            yield
        finally:
            self._is_open.set()
