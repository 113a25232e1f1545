"""Watches a real call, and writes down its steps."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from megawatt.runtime.tapes.harmless import ALLOCATIONS
from megawatt.runtime.tapes.tape import Allocation, Bind, Call, Launch, Layout, Place, Step, layout_of

_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class _Thread(threading.local):
    recorder: "Recorder | None" = None


this_thread = _Thread()


class Unrepeatable(BaseException):
    """Ends a call whose result is dropped, before a step that would do harm. No `except Exception` may stop it."""


class Recorder(TorchDispatchMode):
    """A tensor is known by its storage. The recording is `spoiled` by one that came from elsewhere, and by any step
    that could depend on values.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device, self.spoiled = device, False
        self.guarded: int | None = None  # this many inputs may not be written, and then nor may a foreign tensor
        self.steps: list[Step] = []
        self._slots: dict[StorageWeakRef, tuple[int, int, Layout]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        this_thread.recorder = self
        try:
            with self:
                yield
        finally:
            this_thread.recorder = None

    def take(self, x: Tensor) -> Tensor:
        """An input, in the next slot. Its storage gets a new identity, since inputs may share one now and not later."""
        alias = x.new_empty(0).set_(x.untyped_storage()[:], x.storage_offset(), x.shape, x.stride())
        self._add(alias)
        return alias

    def place_of(self, x: Tensor) -> Place:
        if (known := self._slots.get(_identity(x))) is None or x.is_neg() or x.is_conj():
            self.spoiled = True
            return Place(0)
        slot, start, layout = known
        offset = _start(x) - start
        return Place(slot) if offset == 0 and layout == layout_of(x) else Place(slot, offset, layout_of(x))

    def launched(self, bind: Bind, tensors: Sequence[Tensor]) -> None:
        self.steps.append(Launch(bind, list(map(self.place_of, tensors))))

    def call(self, function: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Runs `function` as one step."""
        self.steps.append(Call(function, (args, kwargs), self.place_of))
        with _disable_current_modes():
            function(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.guarded is not None and op._schema.is_mutable:
            for x in _written_by(op, args, kwargs or {}):
                if self._slots.get(_identity(x), (-1,))[0] < self.guarded:
                    raise Unrepeatable
        results = op(*args, **(kwargs or {}))
        listed = results if isinstance(results, tuple | list) else [results]
        if op.is_view and all(_identity(x) == _identity(args[0]) for x in listed):
            return results  # a view needs no step, and does not make a foreign tensor ours
        new = [(at, x) for at, x in enumerate(listed) if isinstance(x, Tensor) and _identity(x) not in self._slots]
        if _UNREPEATABLE.intersection(op.tags) or any(x.device != self.device for _, x in new):
            self.spoiled = True
        elif op.overloadpacket.__name__ in ALLOCATIONS and new:
            self.steps.append(Allocation(self._add(results), results))
        elif new or op._schema.is_mutable:
            self.steps.append(call := Call(op, (args, kwargs or {}), self.place_of))
            for at, x in new:
                call.keep(at, self._add(x), layout_of(x))
        return results

    def _add(self, x: Tensor) -> int:
        self.spoiled |= x.device != self.device or _identity(x) in self._slots
        return self._slots.setdefault(_identity(x), (len(self._slots), _start(x), layout_of(x)))[0]


def _written_by(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in op._schema.arguments if each.is_write]
    return [x for x in tree_leaves(written) if isinstance(x, Tensor)]


def _identity(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


def _start(x: Tensor) -> int:
    return int(x.storage_offset()) * x.itemsize
