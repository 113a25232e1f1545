"""Metadata that one op leaves about its output for a later op, kept in a weak table and not on the tensor."""

import weakref
from typing import Generic, TypeVar

from torch import Tensor

from megawatt.runtime.private import version_of

Note = TypeVar("Note")


class TensorNotes(Generic[Note]):
    """A note lasts as long as its tensor, and is valid until the tensor or one of its sources is modified."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Tensor], Note, tuple[Tensor | None, ...], list[int]]] = {}

    def __len__(self) -> int:
        return len(self._by_id)

    def put(self, tensor: Tensor, note: Note, sources: tuple[Tensor | None, ...] = ()) -> None:
        if not tensor.is_inference():  # which has no version counter
            key = id(tensor)
            reference = weakref.ref(tensor, lambda _: self._by_id.pop(key, None))
            self._by_id[key] = reference, note, sources, _versions(tensor, *sources)

    def get(self, tensor: Tensor | None) -> Note | None:
        if (entry := self._by_id.get(id(tensor))) is None:
            return None
        _, note, sources, versions = entry
        return note if _versions(tensor, *sources) == versions else None


def _versions(*tensors: Tensor | None) -> list[int]:
    return [version_of(x) for x in tensors if x is not None]
