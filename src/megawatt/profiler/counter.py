"""Lists the ops of a run, with their work and what each read from which. It holds no tensor."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.profiler import counts, meta
from megawatt.profiler.sites import Site, Sites
from megawatt.profiler.timeline import MARK, Kernel
from megawatt.runtime import private
from megawatt.runtime.observer import Count, observing
from megawatt.runtime.replay.aten import ALLOCATIONS
from megawatt.runtime.replay.cache import paused

_Key = private.DispatchKey
_OWN_KERNELS = _Key.CPU, _Key.CUDA, _Key.CompositeExplicitAutograd, _Key.CompositeExplicitAutogradNonFunctional
_WAITING = ("_local_scalar_dense", "is_nonzero")


class Access(NamedTuple):
    maker: int  # the index of the op that last wrote it, or -1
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
    reads: Sequence[Access] = ()
    writes: Sequence[Access] = ()
    unaligned: int = 0  # a product's leading dimension, if it is no multiple of 16 bytes
    only_moves: bool = False  # a copy into another layout
    kernels: list[Kernel] = field(default_factory=list)
    ms: float = 0.0
    floor_ms: float = 0.0
    bound: str = ""

    @property
    def launches(self) -> int:
        return len(self.kernels) or 1


class _CounterState(threading.local):
    op: Op | None = None  # all that runs within one belongs to it


class Counter(private.DispatchMode):
    """Each op runs under a mark with its index, by which a trace's kernels find it."""

    supports_higher_order_operators = True

    def __init__(self, most: int, when_full: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.sites, self.is_full = Sites(), False
        self.guesses: dict[str, bool | float] = {}  # by line
        self._most, self._when_full, self._owner = most, when_full, threading.get_ident()
        self._thread, self._makers = _CounterState(), dict[int, int]()
        self._promised: list[tuple[Op, Count]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a compiled function would run uncompiled

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with observing(self), paused(), meta.fused_attention(), self:
            yield

    def settle(self) -> list[Op]:
        """After the run and its trace have ended."""
        while self._promised:
            op, count = self._promised.pop()
            op.flops += count() if callable(count) else count
        return self.ops

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._thread.op is not None or self._has_stopped() or not isinstance(function, private.OpOverload):
            return function(*args, **kwargs)
        if _is_composite(function) and not types:  # in inference mode, autograd has not taken it apart
            with self:
                if function is meta.ATTENTION and args[0].is_meta:
                    return meta.attend(*args, **kwargs)
                return private.decompose(function, *args, **kwargs)
        if (rule := counts.rule_of(function)).kind is None:
            if torch.is_grad_enabled():
                self.sites.here()  # a view's backward may copy
            result = function(*args, **kwargs)
            if rule.name in ALLOCATIONS and isinstance(result, Tensor):
                self._makers.pop(_storage_of(result), None)
            return result
        site = self.sites.here()
        if rule.name in _WAITING and args[0].is_meta:
            return self._assumed(args[0], site.line or "the program")
        name = function.overloadpacket.__name__.replace("_for_cpu", "")
        op = Op(name if function.namespace == "aten" else f"{function.namespace}.{name}", rule.kind, site)
        index, result = self._run(op, function, args, kwargs)
        work = counts.work_of(function, args, kwargs, result)
        self._describe(op, index, work.reads, work.writes)
        if not op.kind.startswith("fused"):
            op.flops, op.unit = work.flops, work.unit
        if rule.kind == "product":
            op.unaligned = _unaligned([*counts.operands_of(rule.name, args), *(x for x, _ in work.writes[:1])])
        elif rule.name in ("clone", "copy", "_to_copy") and work.reads and work.writes:
            op.only_moves = _only_moves(work.reads[0][0], work.writes[0][0])
        return result

    def run_launcher(self, launcher: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if self._thread.op is not None or self._has_stopped() or not private.dispatch_mode_count():
            return launcher(*arguments)
        name = launcher.__name__.removesuffix("_forward")
        op = Op(f"megawatt.{name}", counts.launcher_kind(name), self.sites.here())
        index, result = self._run(op, launcher, arguments, {})
        inputs = counts.tensors_in(arguments)
        outputs = [x for x in counts.tensors_in([result]) if not any(x is given for given in inputs)]
        self._describe(op, index, counts.sized(inputs), counts.sized(outputs))
        return result

    def add_flops(self, count: Count, operands: torch.dtype) -> None:
        if (op := self._thread.op) is not None:
            self._promised.append((op, count))
            op.unit = counts.unit_of(operands, "matmul")
            op.kind = "fused product" if op.kind == "fused" else op.kind

    def _assumed(self, x: Tensor, line: str) -> bool | float:
        """For a check that nothing is padded or packed, and for a loss that is printed."""
        maker = self.ops[at].name if (at := self._makers.get(_storage_of(x))) is not None else ""
        if maker not in ("all", "any") and not x.is_floating_point():
            raise ValueError(f"a meta tensor has no values, and {line} reads one")
        self.guesses[line] = value = 0.0 if x.is_floating_point() else maker == "all"
        return value

    def _has_stopped(self) -> bool:
        if not self.is_full and len(self.ops) >= self._most and threading.get_ident() == self._owner:
            self.is_full = True
            self._when_full()
        return self.is_full

    def _run(self, op: Op, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[int, Any]:
        index, op.is_backward, op.bytes = len(self.ops), private.current_autograd_node() is not None, 0
        self.ops.append(op)
        self._thread.op = op
        try:
            with private.record_function(f"{MARK}{index}"):
                return index, function(*args, **kwargs)
        finally:
            self._thread.op = None

    def _describe(self, op: Op, index: int, reads: list[tuple[Tensor, int]], writes: list[tuple[Tensor, int]]) -> None:
        def accesses(pairs: list[tuple[Tensor, int]]) -> list[Access]:
            return [Access(self._makers.get(key := _storage_of(x), -1), key, size, x.shape) for x, size in pairs]

        op.reads = accesses(reads)
        self._makers.update((_storage_of(x), index) for x, _ in writes)
        op.writes, op.bytes = accesses(writes), sum(size for _, size in (*reads, *writes))
        if shown := [x for x, _ in reads or writes if x.ndim][:3]:
            sizes = ", ".join("×".join(map(str, x.shape)) for x in shown)
            op.shapes = f"{sizes} {str(shown[0].dtype).removeprefix('torch.')}"


def _storage_of(x: Tensor) -> int:
    return private.storage_id(x) if private.has_storage(x) else id(x)


@functools.cache
def _is_composite(op: Any) -> bool:
    has, name = private.has_kernel_for, op.name()
    known = private.has_kernel(name) and has(name, _Key.CompositeImplicitAutograd)
    return known and not any(has(name, key) for key in _OWN_KERNELS)


def _unaligned(matrices: Sequence[Tensor]) -> int:
    """Only in 16 bits or fewer, where it costs a product its best kernels."""
    leading = (max(x.stride()[-2:]) for x in matrices if x.ndim > 1 and x.itemsize <= 2 and min(x.shape[-2:]) >= 16)
    return next((size for size in leading if size * matrices[0].itemsize % 16), 0)


def _only_moves(source: Tensor, target: Tensor) -> bool:
    if (source.dtype, source.device, source.shape) != (target.dtype, target.device, target.shape):
        return False
    steps = zip(source.shape, source.stride(), target.stride(), strict=True)
    fills_a_part = target.numel() * target.itemsize < target.untyped_storage().nbytes()
    return not fills_a_part and any(size > 1 and before != after for size, before, after in steps)
