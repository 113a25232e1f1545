"""A dispatch mode that records each op of a run, with its FLOPs, bytes and data dependencies. It holds no tensor."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.profiler import meta, op_costs
from megawatt.profiler.op_costs import TensorTraffic
from megawatt.profiler.sites import Site, Sites
from megawatt.profiler.timeline import OP_RANGE_PREFIX, KernelEvent
from megawatt.runtime import private
from megawatt.runtime.observer import Count, observing
from megawatt.runtime.replay.aten import ALLOCATIONS
from megawatt.runtime.replay.cache import paused

_Key = private.DispatchKey
_BACKEND_KEYS = _Key.CPU, _Key.CUDA, _Key.CompositeExplicitAutograd, _Key.CompositeExplicitAutogradNonFunctional
_HOST_READS = ("_local_scalar_dense", "is_nonzero")


class TensorAccess(NamedTuple):
    producer: int  # the index of the op that last wrote it, or -1
    storage: int
    bytes: int
    shape: torch.Size


@dataclass(eq=False, slots=True)
class Op:
    name: str
    kind: str
    site: Site = field(default_factory=Site)
    is_backward: bool = False
    shapes: str = ""
    flops: float = 0.0
    unit: str = "fp32"
    bytes: float | None = None  # None for a kernel that no op accounts for
    reads: Sequence[TensorAccess] = ()
    writes: Sequence[TensorAccess] = ()
    unaligned_dim: int = 0  # a GEMM's leading dimension, if it is not a multiple of 16 bytes
    is_layout_copy: bool = False  # a copy into another layout
    kernels: list[KernelEvent] = field(default_factory=list)
    ms: float = 0.0
    floor_ms: float = 0.0
    bound: str = ""

    @property
    def launches(self) -> int:
        return len(self.kernels) or 1


class _CounterState(threading.local):
    op: Op | None = None  # the op in progress; nested ops are charged to it


class OpCounter(private.DispatchMode):
    """Records ops. Each runs in a profiler range named for its index, which links a trace's kernels to it."""

    supports_higher_order_operators = True

    def __init__(self, max_ops: int, when_full: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.sites, self.is_full = Sites(), False
        self.assumed_values: dict[str, bool | float] = {}  # the values given for meta tensors, by source line
        self._max_ops, self._when_full, self._owner_thread = max_ops, when_full, threading.get_ident()
        self._thread, self._producers = _CounterState(), dict[int, int]()
        self._deferred_flops: list[tuple[Op, Count]] = []
        self._grouped_reads: dict[tuple[Op, int], Callable[[], float]] = {}  # the fraction read, by op and storage

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a compiled function would run uncompiled

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with observing(self), paused.set_to(True), meta.fused_attention(), self:
            yield

    def finish(self) -> list[Op]:
        """Adds the deferred counts and returns the ops. Call it after the run and its trace have ended."""
        while self._deferred_flops:
            op, count = self._deferred_flops.pop()
            op.flops += count() if callable(count) else count
        while self._grouped_reads:
            (op, storage), fraction = self._grouped_reads.popitem()
            op.reads = [x._replace(bytes=round(x.bytes * fraction())) if x.storage == storage else x for x in op.reads]
            op.bytes = sum(x.bytes for x in (*op.reads, *op.writes))
        return self.ops

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._thread.op is not None or self._has_stopped() or not isinstance(function, private.OpOverload):
            return function(*args, **kwargs)
        if _is_composite(function) and not types:  # in inference mode, autograd has not decomposed it
            with self:
                if function is meta.ATTENTION and args[0].is_meta:
                    return meta.attend(*args, **kwargs)
                return private.decompose(function, *args, **kwargs)
        if (info := op_costs.op_info(function)).kind is None:
            if torch.is_grad_enabled():
                self.sites.here()  # a view's backward may copy
            result = function(*args, **kwargs)
            if info.name in ALLOCATIONS and isinstance(result, Tensor):
                self._producers.pop(_storage_of(result), None)
            return result
        site = self.sites.here()
        if info.name in _HOST_READS and args[0].is_meta:
            return self._assumed_value(args[0], site.line or "the program")
        name = function.overloadpacket.__name__.replace("_for_cpu", "")
        op = Op(name if function.namespace == "aten" else f"{function.namespace}.{name}", info.kind, site)
        index, result = self._run(op, function, args, kwargs)
        work = op_costs.work_of(function, args, kwargs, result)
        self._record_accesses(op, index, work.reads, work.writes)
        if not op.kind.startswith("fused"):
            op.flops, op.unit = work.flops, work.unit
        if work.grouped is not None:
            self._grouped_reads[op, _storage_of(work.grouped.weight)] = work.grouped.fraction
        if info.kind == "gemm":
            op.unaligned_dim = _unaligned_dim(
                [*op_costs.operands_of(info.name, args), *(x for x, _ in work.writes[:1])]
            )
        elif info.name in ("clone", "copy", "_to_copy") and work.reads and work.writes:
            op.is_layout_copy = _is_layout_copy(work.reads[0].tensor, work.writes[0].tensor)
        return result

    def run_launcher(self, launcher: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if self._thread.op is not None or self._has_stopped() or not private.dispatch_mode_count():
            return launcher(*arguments)
        name = launcher.__name__.removesuffix("_forward")
        op = Op(f"megawatt.{name}", op_costs.launcher_kind(name), self.sites.here())
        index, result = self._run(op, launcher, arguments, {})
        inputs = op_costs.tensors_in(arguments)
        outputs = [x for x in op_costs.tensors_in([result]) if not any(x is given for given in inputs)]
        self._record_accesses(op, index, op_costs.traffic_of(inputs), op_costs.traffic_of(outputs))
        return result

    def add_flops(self, count: Count, operands: torch.dtype) -> None:
        if (op := self._thread.op) is not None:
            self._deferred_flops.append((op, count))
            op.unit = op_costs.unit_of(operands, "matmul")
            op.kind = "fused gemm" if op.kind == "fused" else op.kind

    def add_grouped_reads(self, weights: Sequence[Tensor | None], ends: Tensor) -> None:
        if (op := self._thread.op) is not None:
            fraction = functools.partial(op_costs.nonempty_fraction, ends)
            self._grouped_reads.update(((op, _storage_of(x)), fraction) for x in weights if x is not None)

    def _assumed_value(self, x: Tensor, line: str) -> bool | float:
        """Returns a stand-in for a meta tensor's value, as read by a check for padding or packing, or a logged loss."""
        producer = self.ops[index].name if (index := self._producers.get(_storage_of(x))) is not None else ""
        if producer not in ("all", "any") and not x.is_floating_point():
            raise ValueError(f"a meta tensor has no values, and {line} reads one")
        self.assumed_values[line] = value = 0.0 if x.is_floating_point() else producer == "all"
        return value

    def _has_stopped(self) -> bool:
        if not self.is_full and len(self.ops) >= self._max_ops and threading.get_ident() == self._owner_thread:
            self.is_full = True
            self._when_full()
        return self.is_full

    def _run(self, op: Op, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[int, Any]:
        index, op.is_backward, op.bytes = len(self.ops), private.current_autograd_node() is not None, 0
        self.ops.append(op)
        self._thread.op = op
        try:
            with private.record_function(f"{OP_RANGE_PREFIX}{index}"):
                return index, function(*args, **kwargs)
        finally:
            self._thread.op = None

    def _record_accesses(self, op: Op, index: int, reads: list[TensorTraffic], writes: list[TensorTraffic]) -> None:
        def accesses(traffic: list[TensorTraffic]) -> list[TensorAccess]:
            return [
                TensorAccess(self._producers.get(key := _storage_of(x), -1), key, size, x.shape) for x, size in traffic
            ]

        op.reads = accesses(reads)
        self._producers.update((_storage_of(x), index) for x, _ in writes)
        op.writes, op.bytes = accesses(writes), sum(size for _, size in (*reads, *writes))
        if described := [x for x, _ in reads or writes if x.ndim][:3]:
            sizes = ", ".join("×".join(map(str, x.shape)) for x in described)
            op.shapes = f"{sizes} {str(described[0].dtype).removeprefix('torch.')}"


def _storage_of(x: Tensor) -> int:
    return private.storage_id(x) if private.has_storage(x) else id(x)


@functools.cache
def _is_composite(op: Any) -> bool:
    has, name = private.has_kernel_for, op.name()
    known = private.has_kernel(name) and has(name, _Key.CompositeImplicitAutograd)
    return known and not any(has(name, key) for key in _BACKEND_KEYS)


def _unaligned_dim(matrices: Sequence[Tensor]) -> int:
    """Returns the first leading dimension that is not a multiple of 16 bytes, or 0.

    Only dtypes of 16 bits or fewer count, since there it keeps a GEMM from the fastest kernels.
    """
    leading = (max(x.stride()[-2:]) for x in matrices if x.ndim > 1 and x.itemsize <= 2 and min(x.shape[-2:]) >= 16)
    return next((size for size in leading if size * matrices[0].itemsize % 16), 0)


def _is_layout_copy(source: Tensor, target: Tensor) -> bool:
    if (source.dtype, source.device, source.shape) != (target.dtype, target.device, target.shape):
        return False
    axes = zip(source.shape, source.stride(), target.stride(), strict=True)
    fills_a_slice = target.numel() * target.itemsize < target.untyped_storage().nbytes()
    return not fills_a_slice and any(size > 1 and before != after for size, before, after in axes)
