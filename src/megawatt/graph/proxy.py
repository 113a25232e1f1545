"""Wrappers that stand for a library's object, and that a guard sees through."""

from typing import Any


class Proxy:
    """A wrapper of `target`, which a guard treats as the target itself."""

    target: Any


def target_of(value: Any) -> Any:
    """Returns what a proxy wraps, and any other value as it is."""
    return value.target if isinstance(value, Proxy) else value
