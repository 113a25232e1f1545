"""Limits the size of a dict that serves as a cache."""

from collections.abc import Mapping
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


def newest(entries: Mapping[Key, Item], count: int) -> dict[Key, Item]:
    """Returns the `count` entries that were inserted last. It is a copy, since another thread may be reading."""
    return dict(list(entries.items())[-count:]) if count else {}
