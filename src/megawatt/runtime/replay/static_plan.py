"""A launch plan that writes its results into preallocated tensors, as a CUDA graph of it must."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.runtime import private
from megawatt.runtime.ir import Graph, Program, Value, substituted
from megawatt.runtime.replay import aten
from megawatt.runtime.replay.plan import LaunchPlan

# The allocator keeps blocks up to this size apart, and there every loss that a caller keeps moves all later ones.
_SMALL_BYTES = 1 << 20
STAGING_BYTES = 32 << 20
_ALIGNMENT = 512


def scratch_bytes(program: Program) -> int | None:
    """Returns the peak size of the plan's temporaries, or None if no graph can hold it."""
    results, live, peak = _results_of(program), dict[Value, int](), 0
    for node, dead in program.last_uses().items():
        if not (node.kind or aten.is_capture_safe(vars(node)["aten"])) or (node in results and not _is_dense(node)):
            return None
        if "strides" in vars(node) and node not in results:
            live[node] = _bytes_of(node)
        peak = max(peak, sum(live.values()))
        for value in dead:
            live.pop(value, None)
    return peak


def staged_bytes(program: Program) -> int | None:
    """Returns the size of a buffer that stages all of the plan's inputs and results, or None if one is not dense."""
    values = *program.inputs[1:], *_results_of(program)
    return sum(_bytes_of(x) + _ALIGNMENT for x in values) if all(map(_is_dense, values)) else None


class StaticPlan:
    """A plan whose `body` takes its inputs and then its results. Small tensors, or all, go through `staging`."""

    def __init__(self, program: Program, tensors: Sequence[Tensor], staging: Tensor, stages_all: bool = False) -> None:
        (_, *inputs), results = program.inputs, _results_of(program)
        self._allocate = private.empty_on_gpu if staging.is_cuda else private.empty_on_cpu
        self._layouts = [(tuple(value.shape), value.strides, value.dtype) for value in results]
        self.body = LaunchPlan(_with_output_arguments(program, results))
        views = [value for value in program.nodes if value.kind == "view" and value in program.outputs]
        self._outputs = Program((), [*inputs, *results], views, program.outputs).compile()
        self._staged, used = dict[int, Tensor](), 0
        # The indices of the staged inputs and results, by dtype, since a foreach copy takes only one.
        self._copied_in, self._copied_out = (defaultdict[torch.dtype, list[int]](list) for _ in range(2))
        for index, value in enumerate((*inputs, *results)):
            size, is_input = _bytes_of(value), index < len(inputs)
            moves = size <= _SMALL_BYTES and not (is_input and isinstance(tensors[index], nn.Parameter))
            if 0 < size <= len(staging) - used and (stages_all or (moves and _is_dense(value))):
                memory = staging[used : used + size].view(value.dtype)
                self._staged[index] = memory.as_strided(value.shape, value.strides)
                (self._copied_in if is_input else self._copied_out)[value.dtype].append(index)
                used += size + -size % _ALIGNMENT

    def replay(self, tensors: Sequence[Tensor], run_body: Callable[[Sequence[Tensor]], None]) -> tuple[Any, ...]:
        buffers = [*tensors, *itertools.starmap(self._allocate, self._layouts)]
        staged = [*map(self._staged.get, itertools.count(), buffers)]
        _copy(staged, buffers, self._copied_in.values())
        run_body(staged)
        _copy(buffers, staged, self._copied_out.values())
        return self._outputs(*buffers)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor], groups: Iterable[Sequence[int]]) -> None:
    for group in groups:
        private.foreach_copy_([*map(targets.__getitem__, group)], [*map(sources.__getitem__, group)])


def _with_output_arguments(program: Program, results: Sequence[Value]) -> Program:
    graph = Graph()
    copies = {value: graph.copy_of(value, None) for value in (*program.inputs, *results)}
    inputs = list(copies.values())
    for node in program.nodes:
        if node not in copies:
            copies[node] = graph.copy_of(node, copies)
        elif not node.kind and aten.name_of(op := vars(node)["aten"]) in aten.GEMMS and op is op.overloadpacket.default:
            args, kwargs = substituted((node.args, node.kwargs), copies)
            graph.call(op.overloadpacket.out, args, {**kwargs, "out": copies[node]})
        elif node.kind != "allocation":
            graph.call(Tensor.copy_, (copies[node], graph.copy_of(node, copies)))
    return Program((), inputs, [node for node in graph.nodes if not node.is_input], ())


def _results_of(program: Program) -> list[Value]:
    """Returns the tensors that the plan makes and that outlive a replay."""
    wanted = {value.base for value in program.outputs if value is not None}
    return [node for node in program.nodes if node in wanted]


def _bytes_of(value: Value) -> int:
    return value.shape.numel() * value.dtype.itemsize


def _is_dense(value: Value) -> bool:
    like = torch.empty_strided(value.shape, value.strides, device="meta")
    return bool(torch.ops.aten.is_non_overlapping_and_dense(like))
