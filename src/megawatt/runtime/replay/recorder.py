"""Records a real call as a launch plan, from the dispatcher and from our own launches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef

from megawatt.runtime import private
from megawatt.runtime.ir import Graph, Program, Value
from megawatt.runtime.replay import aten
from megawatt.runtime.replay.launch_code import Apply, compiled_launch
from megawatt.runtime.replay.plan import layout_of, view_of
from megawatt.runtime.settings import ThreadSetting

active_recorder = ThreadSetting["Recorder | None"](None)


class Recorder(private.DispatchMode):
    """Records ops, and tracks tensors by storage. An unknown tensor, or an op that reads values, invalidates it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.is_valid, self.graph = device, True, Graph()
        self.stream = self.graph.input()
        self._inputs, self.nodes = [self.stream], list[Value]()
        self._bases: dict[StorageWeakRef, tuple[Value, int]] = {}  # each with its first byte

    def record(self, function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[list[Any], Any]:
        """Calls `function` with an alias of each tensor, which becomes an input. Returns its arguments and result."""
        aliases = [self._add_input(x) if isinstance(x, Tensor) else x for x in arguments]
        with active_recorder.set_to(self), self:
            return aliases, function(*aliases)

    def value_of(self, x: Any) -> Any:
        """Returns the node for a tensor, and anything else as it is."""
        if not isinstance(x, Tensor):
            return x
        base, offset = self._locate(x)
        if not self.is_valid or (offset == 0 and layout_of(x) == (base.shape, base.strides, base.dtype)):
            return base
        if offset == 0 and x.dtype == base.dtype:
            return self._add(Tensor.as_strided, (base, tuple(x.shape), x.stride()), kind="view")
        return self._add(view_of, (base, offset, *layout_of(x)), kind="view")

    def take(self, results: Sequence[Any]) -> Program:
        """Returns what has been recorded since the last such call, as a program that gives the results."""
        outputs = list(map(self.value_of, results))
        program = Program((), self._inputs, self.nodes, outputs)
        self._inputs, self.nodes = [self.stream], []
        return program

    def launched(self, launch: Apply, tensors: Sequence[Tensor]) -> None:
        bases, offsets = zip(*map(self._locate, tensors), strict=True)
        self._add(compiled_launch(launch, offsets), (self.stream, *bases), kind="launch")

    def call(self, function: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Runs `function` as one node."""
        self._add(function, *map_aggregate((args, kwargs), self.value_of), kind="launch")
        with private.no_dispatch_modes():
            function(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        listed = results if isinstance(results, tuple | list) else [results]
        if op.is_view and all(aten.storage_of(x) == aten.storage_of(args[0]) for x in listed):
            return results  # a view needs no node, and does not make a foreign tensor ours
        new = {
            index: x
            for index, x in enumerate(listed)
            if isinstance(x, Tensor) and aten.storage_of(x) not in self._bases
        }
        if aten.reads_values(op, args) or torch.Tag.inplace_view in op.tags:
            self.is_valid = False
        elif (name := aten.name_of(op)) in aten.ALLOCATIONS | aten.ZEROS and new:
            allocate = private.empty_on_gpu if results.is_cuda else private.empty_on_cpu
            self._track(results, memory := self._add(allocate, layout_of(results), like=results, kind="allocation"))
            if name in aten.ZEROS:  # the op's own call, with its options to parse, costs the host several times more
                self._add(Tensor.zero_, (memory,)).note(aten=torch.ops.aten.zero_.default)
        elif new or private.schema_of(op).is_mutable:
            given: Any = map_aggregate((args, kwargs or {}), self.value_of)
            like = results if isinstance(results, Tensor) else None
            node = self._add(private.unwrapped(op), *given, like=like).note(aten=op)
            for index, x in new.items():
                if like is None:
                    self.nodes.append(self.graph.item(node, index, x))
                self._track(x, self.nodes[-1])
        return results

    def _add_input(self, x: Tensor) -> Tensor:
        """Returns an alias of `x` whose storage has a new identity, since inputs may share one now and not later."""
        alias = x.new_empty(0).set_(x.untyped_storage()[:], x.storage_offset(), x.shape, x.stride())
        self._inputs.append(self.graph.input(alias))
        self._track(alias, self._inputs[-1])
        return alias.requires_grad_(x.requires_grad and torch.is_grad_enabled())

    def _add(self, *args: Any, **metadata: Any) -> Value:
        self.nodes.append(self.graph.call(*args, **metadata))
        return self.nodes[-1]

    def _track(self, x: Tensor, value: Value) -> None:
        self.is_valid &= x.device == self.device and aten.storage_of(x) not in self._bases
        self._bases[aten.storage_of(x)] = value.note(strides=x.stride()), _first_byte(x)

    def _locate(self, x: Tensor) -> tuple[Value, int]:
        if (known := self._bases.get(aten.storage_of(x))) is None or x.is_neg() or x.is_conj():
            self.is_valid = False
            return self.stream, 0
        base, base_start = known
        return base, _first_byte(x) - base_start


def _first_byte(x: Tensor) -> int:
    return int(x.storage_offset()) * x.itemsize
