"""Records which backend ran each op, for `explain`."""

import threading

FALLBACK = ""  # logged in place of an op's name, paired with the reason that stock code ran


class _LogState(threading.local):
    def __init__(self) -> None:
        self.stack: list[BackendLog] = []
        self.op_count = 0


_thread = _LogState()


class BackendLog:
    """While entered, collects the (op, backend) pairs that ran in this thread."""

    def __init__(self) -> None:
        self.entries: set[tuple[str, str]] = set()

    def __enter__(self) -> "BackendLog":
        _thread.stack.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _thread.stack.pop()

    @staticmethod
    def current() -> "BackendLog":
        """Returns the log that ops now go to, or a new one if there is none."""
        return _thread.stack[-1] if _thread.stack else BackendLog()

    @staticmethod
    def count() -> int:
        """Returns a number that grows whenever an op runs in this thread."""
        return _thread.op_count

    @staticmethod
    def note(pairs: set[tuple[str, str]]) -> None:
        _thread.op_count += 1
        if _thread.stack:
            _thread.stack[-1].entries |= pairs
