"""Undoes what a call changes among a guard's values, so that a refused trace leaves no effect."""

import contextlib
from collections.abc import Iterator
from typing import Any

from megawatt.graph.equality import are_same, contents_of
from megawatt.graph.guard import Guard
from megawatt.runtime.refusal import Refusal

CHANGES_STATE = "its forward changes the module, or something else that outlives the call"


@contextlib.contextmanager
def unchanging(guard: Guard) -> Iterator[None]:
    """Undoes what a call changes among the guarded values, and then refuses it."""
    saved = [(container, contents_of(container)) for container in guard.containers()]
    guard.on_new_container = lambda container: saved.append((container, contents_of(container)))
    try:
        yield
    finally:
        guard.on_new_container = None
        changed = [(container, before) for container, before in saved if not are_same(contents_of(container), before)]
        is_changed = bool(changed) or not guard.reads_hold()
        for container, before in changed:
            _refill(container, before)
        for kind, name, value in guard.class_attributes:
            if vars(kind).get(name) is not value:
                setattr(kind, name, value)
    if is_changed:
        raise Refusal(CHANGES_STATE)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(zip(contents[: len(contents) // 2], contents[len(contents) // 2 :], strict=True))
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
