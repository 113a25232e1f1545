"""Records which backend ran each op, for `explain`."""

import threading

FALLBACK = ""  # in a backend_log, in the place of an op, beside the reason that stock code ran


class _LogState(threading.local):
    def __init__(self) -> None:
        self.backend_logs: list[BackendLog] = []
        self.notes = 0


_thread = _LogState()


class BackendLog:
    """While entered, collects the (op, backend) pairs that ran in this thread."""

    def __init__(self) -> None:
        self.entries: set[tuple[str, str]] = set()

    def __enter__(self) -> "BackendLog":
        _thread.backend_logs.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _thread.backend_logs.pop()

    @staticmethod
    def count() -> int:
        """Returns a number that grows whenever an op runs in this thread."""
        return _thread.notes

    @staticmethod
    def note(pairs: set[tuple[str, str]]) -> None:
        _thread.notes += 1
        if _thread.backend_logs:
            _thread.backend_logs[-1].entries |= pairs
