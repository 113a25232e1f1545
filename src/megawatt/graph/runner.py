"""Runs a fused program: as Python, or once its shapes repeat, as launch plans."""

import functools
import itertools
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megawatt.graph.call import methods_of
from megawatt.graph.checkpoint import CheckpointedProgram, can_recompute, is_one_node
from megawatt.graph.locality import TokenAxes, for_an_empty_cache
from megawatt.graph.memory import peak_bytes
from megawatt.graph.ordering import with_eager_tail
from megawatt.graph.partition import runs_of
from megawatt.graph.sharing import sharers_of
from megawatt.graph.streams import compile_forked
from megawatt.ops.matmul.configs import FEW_ROWS
from megawatt.runtime.ir import Graph, Program
from megawatt.runtime.launch_modes import launches_are_free, will_be_replayed
from megawatt.runtime.modes import checkpointing
from megawatt.runtime.private import pack_hook
from megawatt.runtime.replay.plan_graphs import PlanGraphs
from megawatt.runtime.replay.precompile import precompile
from megawatt.runtime.replay.region import replayed
from megawatt.runtime.retention import retaining

_MIN_PRECOMPILED = 8
_MIN_SHARERS = 8  # of a region, which then repay its recording within one call of their model
_MAX_HOST_BOUND_WORK = 1 << 40  # multiply-adds; with more, an H100 takes longer over a layer than the host does
_MAX_STAGED_WORK = 1 << 37  # the same for the host's replay of a launch plan


class _ReplayHints(NamedTuple):
    repeats: bool
    with_graphs: bool
    varies: bool  # its lengths come from buckets
    is_small_decode: bool  # a decoding step of few rows
    is_host_bound: bool  # the GPU would finish sooner than its Python


class Runner:
    """The executor of one fused program.

    With `with_graphs`, training replays CUDA graphs. With `forks`, a static graph of it has side streams. With
    `axes`, a long checkpointed call runs in tiles.
    """

    def __init__(
        self, program: Program, with_graphs: bool = False, forks: bool = False, axes: TokenAxes | None = None
    ) -> None:
        self.program, self._with_graphs, self._forks, self._axes = program, with_graphs, forks, axes
        self.segments: list[_Segment] = []
        self._plain, self._recent = program.compile(), deque[torch.Size](maxlen=3)
        self._first = next(at for at, value in enumerate(program.inputs) if value.is_tensor)
        has_one_token = program.inputs[self._first].shape[1:-1] == (1,)
        self._is_decode_step = has_one_token and not (forks or torch.is_grad_enabled())
        self._weights = sum(x.shape.numel() * (1 + (x.dtype == torch.uint8)) for x in program.held if x.ndim > 1)
        self._precompiled: set[Hashable] = {False, True} if len(program.nodes) < _MIN_PRECOMPILED else set()

    def __call__(self, held: Sequence[Tensor], *inputs: Any, varies: bool = False) -> Sequence[Any]:
        if (is_free := launches_are_free()) not in self._precompiled:
            self._precompile(is_free, held, inputs)
        if is_free:
            return (self._forked if self._forks else self._plain)(*held, *inputs)
        # A recording costs many calls, which shapes that come back only now and then would never repay. Graphs also
        # cost memory, which must not be taken in the middle of a run because a length came twice by chance.
        repeats = self._recent.count(shape := inputs[self._first].shape)
        self._recent.append(shape)
        is_small_decode = self._is_decode_step and shape[0] <= FEW_ROWS
        is_host_bound = self._is_checkpointed_block if self._forks else self.is_host_bound(shape[:-1].numel())
        # A checkpoint may recompute from dense copies, which must find the region that its forward took.
        if has_hooks := pack_hook() is not None:
            is_host_bound &= all(x.is_contiguous() and not x.data_ptr() % 16 for x in inputs if type(x) is Tensor)
        if not (repeats or is_small_decode or is_host_bound):
            return self._plain(*held, *inputs)
        with_graphs = self._with_graphs and (self._stages(shape) if varies else repeats == self._recent.maxlen)
        hints = _ReplayHints(bool(repeats), with_graphs and not has_hooks, varies, is_small_decode, is_host_bound)
        return self._in_segments(*held, *inputs, hints)

    def checkpointed(self, held: Sequence[Tensor], *inputs: Any) -> Sequence[Any]:
        """Runs the program as an activation checkpoint, which it must be able to: see `can_checkpoint`."""
        if not self._is_one_node:  # each output needs a region of its own: see `runs_of`
            first, *others = inputs
            return checkpoint(lambda x: self(held, x, *others), first, use_reentrant=False)  # type: ignore[no-any-return]
        program, shape = self._checkpointed, inputs[0].shape
        is_host_bound, repeats = self._is_host_bound_on(shape), shape in self._recent
        self._recent.append(shape)
        if False not in self._precompiled and not program.is_tiled(inputs[0]):  # a dry run has no tiles
            self._precompile(False, held, inputs)
        at_once = is_host_bound and len(program.sharers) >= _MIN_SHARERS
        replays = (is_host_bound or repeats) and not self._keeps_results
        return program(held, inputs, replays, self._with_graphs and self._stages(shape) and not self._forks, at_once)

    def expect(self, held: Sequence[Tensor], calls: Iterator[Sequence[Any]]) -> None:
        """Precompiles for the inputs of several calls, once, so that no later length stalls a step."""
        if "lengths" not in self._precompiled and len(self.program.nodes) >= _MIN_PRECOMPILED:
            self._precompile("lengths", held, next(calls), calls)

    def is_host_bound(self, tokens: int) -> bool:
        return tokens * self._weights < _MAX_HOST_BOUND_WORK

    def _is_host_bound_on(self, shape: torch.Size) -> bool:
        """Returns whether the host limits a call on an input of this shape.

        A denoiser's block has twice a layer's Python: at 1024 px, Flux's takes as long as an H200 does.
        """
        return self.is_host_bound(shape[:-1].numel() // (2 if self._forks else 1))

    @functools.cached_property
    def _is_checkpointed_block(self) -> bool:
        """Returns whether this is a denoiser's block that should replay regions under a checkpoint of PyTorch's.

        The program was traced under one or not, and for one shape.
        """
        shape = self.program.inputs[self._first].shape
        return checkpointing() and len(shape) == 3 and not self._keeps_results and self._is_host_bound_on(shape)

    @functools.cached_property
    def _keeps_results(self) -> bool:
        """Returns whether a checkpoint may keep an op's results, which a launch plan cannot."""
        return any(node.target is retaining for node in self.program.nodes)

    @functools.cached_property
    def _is_one_node(self) -> bool:
        return is_one_node(self.program)

    @functools.cached_property
    def with_an_empty_cache(self) -> "Runner":
        """Returns a runner for calls that begin their KV cache, in which attention can be part of a region."""
        return Runner(for_an_empty_cache(self.program), self._with_graphs)

    @functools.cached_property
    def peak_bytes(self) -> int:
        return peak_bytes(self.program)

    @functools.cached_property
    def can_checkpoint(self) -> bool:
        return can_recompute(self.program)

    def why_no_graphs(self) -> set[str]:
        every = [graphs for segment in self.segments for graphs in (segment.graphs, segment.sharers.graphs)]
        every += [self._checkpointed.sharers.graphs] if "_checkpointed" in vars(self) else []
        return {graphs.why_not for graphs in every if graphs.why_not}

    def _stages(self, shape: torch.Size) -> bool:
        return shape[:-1].numel() * self._weights < _MAX_STAGED_WORK

    def _precompile(
        self, purpose: Hashable, held: Sequence[Tensor], inputs: Sequence[Any], others: Iterable[Sequence[Any]] = ()
    ) -> None:
        self._precompiled.add(purpose)
        kind = self._plain.__code__, purpose, *((x.shape, x.dtype, x.requires_grad) for x in held)
        calls = ([*held, *map(_without_effects, each)] for each in itertools.chain([inputs], others))
        precompile(kind, self._plain, next(calls), calls)

    @functools.cached_property
    def _checkpointed(self) -> CheckpointedProgram:
        return CheckpointedProgram(self.program, self._axes, saves_all=self._forks)

    @functools.cached_property
    def _forked(self) -> Callable[..., Sequence[Any]]:
        return compile_forked(self.program, self)

    @functools.cached_property
    def _in_segments(self) -> Callable[..., Sequence[Any]]:
        is_block = self._forks and self._is_checkpointed_block
        held, inputs, _, outputs = program = with_eager_tail(self.program) if is_block else self.program
        graph = Graph()
        copies = {value: graph.copy_of(value, None) for value in (*held, *inputs)}
        parameters = [*copies.values(), hints := graph.input()]
        for run, is_region in runs_of(program):
            inside = set(run)
            reads = list(dict.fromkeys(value for node in run for value in node.reads if value not in inside))
            results = [node for node in run if not inside.issuperset(node.readers)]
            if not (is_region and results and any(x.is_tensor for x in reads)):
                for node in run:
                    copies[node] = graph.copy_of(node, copies)
            else:
                self.segments.append(_Segment(Program((), reads, run, results), 1 if is_block else _MIN_SHARERS))
                several = graph.call(self.segments[-1], (hints, *map(copies.__getitem__, reads)))
                copies |= {result: graph.item(several, at, result) for at, result in enumerate(results)}
        calls = [node for node in graph.nodes if not node.is_input]
        return Program((), parameters, calls, [copies[value] for value in outputs]).compile()


class _Segment:
    def __init__(self, program: Program, min_sharers: int) -> None:
        self.graphs, self._plain, self._min_sharers = PlanGraphs(), program.compile(), min_sharers
        self._small_decode, self.sharers = will_be_replayed.set_to(True)(self._plain), sharers_of(self._plain)

    def __call__(self, hints: _ReplayHints, *arguments: Any) -> Sequence[Any]:
        """Runs the segment, as a replayed region if that pays.

        A decoding step of few rows takes our GEMMs, which are fewer than cuBLAS's and cheaper in a launch plan.
        """
        repeats, with_graphs, varies, is_small_decode, is_host_bound = hints
        run = self._small_decode if is_small_decode else self._plain
        graphs = (self.sharers.graphs if varies else self.graphs) if with_graphs else None
        at_once = is_host_bound and len(self.sharers) >= self._min_sharers
        if not (at_once or repeats or is_small_decode or checkpointing()):
            return run(*arguments)
        return replayed(run, (self.sharers.identity, is_small_decode), arguments, graphs, at_once) or run(*arguments)


def _without_effects(x: Any) -> Any:
    return types.SimpleNamespace(**methods) if (methods := methods_of(type(x))) else x
