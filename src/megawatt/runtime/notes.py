"""What one op knows about its output that a later op can use, kept beside the tensor and not on it."""

import weakref
from typing import Any, Generic, TypeVar

from torch import Tensor

Note = TypeVar("Note")


class TensorNotes(Generic[Note]):
    """A note lasts as long as its tensor, and holds until that or one of its sources is written into."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Any, Note, tuple[Tensor | None, ...], list[int]]] = {}

    def put(self, tensor: Tensor, note: Note, sources: tuple[Tensor | None, ...] = ()) -> None:
        if not tensor.is_inference():  # which counts no writes
            key = id(tensor)
            reference = weakref.ref(tensor, lambda _: self._by_id.pop(key, None))
            self._by_id[key] = reference, note, sources, _versions(tensor, *sources)

    def get(self, tensor: Tensor | None) -> Note | None:
        found = self._by_id.get(id(tensor))
        return found[1] if found is not None and _versions(tensor, *found[2]) == found[3] else None


def _versions(*tensors: Tensor | None) -> list[int]:
    return [x._version for x in tensors if x is not None]
