"""The patch that traces a module of the user's: for fixed sizes at first, and for dynamic ones once they vary."""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.graph import monitor
from megawatt.graph.call import Call
from megawatt.graph.locality import TokenAxes
from megawatt.graph.rewriter import Options
from megawatt.graph.runner import Runner
from megawatt.graph.traces import TraceEntry
from megawatt.ops.matmul import casts
from megawatt.patch import floor
from megawatt.patch.bypass import Bypass
from megawatt.patch.fused import MAX_KEYS, FusedPatch, TraceKey
from megawatt.patch.own.functions import SwapsFunctions
from megawatt.patch.own.head import RunnerWithHead, head_of
from megawatt.patch.own.sizes import OwnFloor, vocabulary_of
from megawatt.patch.own.stock_graphs import StockGraphs
from megawatt.runtime.ir import Program, Value
from megawatt.runtime.modes import checkpoint_choices, checkpointing, is_capturing, may_be_reentrant
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay.aten import tensors_in

_FIRST_SHAPES = 3  # as of a batch, an epoch's last batch and an evaluation
_MAX_SMALL_INPUTS = 4096
_CALLS_BEFORE_A_GRAPH, _CALLS_AFTER_A_REFUSAL = 32, 1024  # a trace and a capture cost about a hundred


class OwnPatch(SwapsFunctions, FusedPatch):
    """More rules apply to fixed sizes, and any code can be traced for them, but each shape then costs a trace."""

    floor: OwnFloor

    def __init__(self, module: nn.Module, pattern: str, is_outermost: bool) -> None:
        super().__init__(module, pattern)
        self.floor, self.is_users, self._is_outermost = OwnFloor(module), True, is_outermost
        self._fixed, self._refused = set[Hashable](), deque[Hashable](maxlen=_FIRST_SHAPES)
        self._bypass, self._graphs = Bypass(module), StockGraphs(module)
        self._calls_left: dict[Hashable, int] = {}  # for each small input, before a graph is tried

    @property
    def options(self) -> Options:
        return super().options._replace(casts_weights=True)

    def tensor_within(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        return next(iter(tensors_in((args, kwargs))), None)

    def call_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        call, choices = Call(args, kwargs), checkpoint_choices()[0]
        shapes = tuple(call.axes)
        # Code that needs fixed sizes gets them for a shape that comes again.
        if len(self._fixed) < (MAX_KEYS if shapes in self._refused else _FIRST_SHAPES):
            self._fixed.add(shapes)
        is_fixed = shapes in self._fixed
        if is_fixed if choices is None else choices.setdefault((self, shapes), is_fixed):
            return call
        return Call(args, kwargs, self.dynamic)

    def entry_for(self, key: TraceKey, call: Call) -> TraceEntry:
        try:
            return super().entry_for(key, call)
        except Refusal:
            if call.dynamic is not None:
                self._refused.append(tuple(getattr(x, "shape", ()) for x in call.inputs))
            raise

    def runner_of(self, program: Program, axes: TokenAxes | None) -> Runner:
        x, module = next(x for x in program.inputs if x.is_tensor), self.module
        with_graphs = "graph" in self.patterns and self.floor.gains_from_graphs(x)
        vocabulary = vocabulary_of(module) if module.training else ()
        # A recomputation may find the logits read, and would then save other tensors than its forward did.
        may_defer = "loss" in self.patterns and not (checkpointing() or may_be_reentrant(module.training))
        if may_defer and (head := head_of(program, vocabulary)) is not None:
            return RunnerWithHead(program, head, with_graphs)
        if not (self.precision or any(map(_is_fused, program.nodes))):
            raise Refusal("its forward has nothing that a rule knows")
        return Runner(program, with_graphs)

    def fall_back(self, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        if reason != floor.REASON or not self._is_outermost or torch.is_grad_enabled() or self.module.training:
            return super().fall_back(reason, *args, **kwargs)
        self.fallbacks.add(reason)
        if args and type(x := args[0]) is Tensor:
            key = x.shape, x.dtype, x.get_device()
            if len(self._calls_left) < _MAX_SMALL_INPUTS:
                self._calls_left.setdefault(key, _CALLS_BEFORE_A_GRAPH)
                self.shortcut = self._infer_as_stock
            if self._calls_left.get(key) == 0 and not is_capturing(x):
                try:
                    return self._replay_stock(args, kwargs)
                except Refusal as refusal:
                    self.fallbacks.add(f"it ran without a graph, since {refusal}")
                    self._calls_left[key] = _CALLS_AFTER_A_REFUSAL
        return self._bypass.without_patches(self.stock, args, kwargs)

    def _replay_stock(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if "graph" not in self.patterns:
            raise Refusal("the graph pattern is off")
        result = self._graphs.run(self.stock, args, kwargs)
        self.fallbacks.add("for a small input, stock's own kernels were replayed as a CUDA graph")
        return result

    def _infer_as_stock(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Skips the checks that a small input has passed before. They would cost a tiny model a tenth."""
        if torch.is_grad_enabled() or self.module.training or not args or type(x := args[0]) is not Tensor:
            return NotImplemented
        if x.is_nested or not (calls_left := self._calls_left.get(key := (x.shape, x.dtype, x.get_device()))):
            return NotImplemented
        if self.precision or not self.enabled or monitor.active_guard.value is not None or not floor.is_on(x):
            return NotImplemented
        self._calls_left[key] = calls_left - 1
        return self._bypass.without_patches(self.stock, args, kwargs)

    def after_refusal(self, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.stock_with_swaps(*args, **kwargs)


def _is_fused(node: Value) -> bool:
    """Returns whether a node is an op of ours that does more than one linear layer or a cast."""
    module = str(getattr(node.target, "__module__", ""))
    return module.startswith(("megawatt.graph.rules", "megawatt.ops")) and module != casts.__name__
