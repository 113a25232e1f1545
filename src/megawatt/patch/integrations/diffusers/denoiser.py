"""A denoiser's fused program, replayed as a CUDA graph while nothing needs a gradient."""

import contextlib
import functools
import math
import numbers
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.graph import memory
from megawatt.graph.call import Call
from megawatt.graph.rules.convolutions import image_weights
from megawatt.graph.traces import CHANGES_TOO_OFTEN, TraceEntry
from megawatt.patch.accounting import account_for
from megawatt.patch.base import patch_of
from megawatt.patch.fused import MAX_KEYS, TraceKey
from megawatt.patch.integrations.diffusers import layout
from megawatt.patch.integrations.diffusers.checkpoint import checkpoints_blocks, own_checkpoints
from megawatt.patch.integrations.diffusers.part import PartPatch
from megawatt.patch.integrations.hooks import is_group_offloaded, is_offloaded
from megawatt.runtime.bounded import newest
from megawatt.runtime.modes import is_capturing
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay.precompile import starting_triton
from megawatt.runtime.replay.static_graph import StaticGraph

_MAX_GRAPHS = 4
# A speculative replay that misses wastes a whole call, so this many calls must hit before the next one.
_CALLS_AFTER_A_MISS = 8
# A graph's memory serves nothing else. A call with large activations has long kernels, and gains little from one.
_MAX_SHARE = 1 / 32  # of the GPU's memory, for all the graphs of a network
_TOO_LARGE = "it ran without a graph, since that would hold more than 3% of the GPU's memory"
# Blocks of this size keep the GPU busy without a graph. They share one trace, so they take the shapes after the first,
# until one has come often enough to repay a trace of the whole network.
_MIN_BLOCKS, _MIN_BLOCK_WEIGHTS, _CALLS_BY_BLOCKS = 8, 1 << 26, 256
_NEW_SHAPES = "its shapes are new; its blocks were fused, one by one"
_lock = threading.RLock()  # a graph has one set of buffers


class _DenoiserGraph(NamedTuple):
    key: TraceKey
    entry: TraceEntry
    held: Sequence[Tensor]
    weights: Sequence[int]  # the indices of the 2-D convolutions' weights among the held tensors
    placement: layout.Placement  # of the held tensors
    graph: StaticGraph
    is_random: bool
    nbytes: int  # of its activations

    def can_read(self, held: Sequence[Tensor]) -> bool:
        """Returns whether these tensors are where the graph reads the held ones."""
        return layout.placement_of(held, self.weights) == self.placement

    def has_current_weights(self) -> bool:
        guard, _, (traced, *_) = self.entry
        weights = self.held[: len(traced.indices)]
        is_on_device = all(x.device == self.graph.device for x in weights) or not self.graph.is_captured
        return is_on_device and not guard.is_obsolete() and set(map(id, guard.tensors())).issuperset(map(id, weights))


class DenoiserPatch(PartPatch):
    calls_hooked_parts = False  # it would have no graph, and each block is fused within its hooks anyway
    _calls_to_wait = 0

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # The latest first. It is changed in place, since functools.wraps gives a wrapper a copy of our attributes.
        self.graphs: list[_DenoiserGraph] = []
        self._calls_by_blocks: dict[TraceKey, int] = {}

    def set_patterns(self, patterns: frozenset[str]) -> None:
        super().set_patterns(patterns)
        self.graphs.clear()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not checkpoints_blocks(self.module):
            return super().forward(*args, **kwargs)
        self.fallbacks.add("it was not fused as a whole, since it checkpoints its blocks")
        with own_checkpoints(self.module):
            return self.stock(*args, **kwargs)

    def call_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        """Returns the call with its timestep on the device, since each value would otherwise need its own graph."""
        at, sample = self.parameters.index("timestep"), next(iter((*args, *kwargs.values())))
        if len(args) > at:
            args = *args[:at], _on_device_of(args[at], sample), *args[at + 1 :]
        elif "timestep" in kwargs:
            kwargs = kwargs | {"timestep": _on_device_of(kwargs["timestep"], sample)}
        return Call(args, kwargs)

    def replay_of(self, key: TraceKey, call: Call) -> Callable[[], Any]:
        if is_capturing(call.inputs[0]):
            return super().replay_of(key, call)
        with _lock:
            expected = next((each for each in self.graphs if each.key == key), None)
            results = None if expected is None or self._calls_to_wait else self._replay_unchecked(expected, call)
            waited, self._calls_to_wait = self._calls_to_wait, _CALLS_AFTER_A_MISS * (expected is not None)
            try:
                with starting_triton(call.inputs[0]) if self.traces is None else contextlib.nullcontext():
                    entry = self.entry_for(key, call)
            except Refusal:
                layout.move_back()
                self._drop_stale_graphs()
                raise
            traced, runner, *_ = entry.result
            held = traced.held(entry.guard)
            if is_hit := expected is not None and expected.entry is entry:
                self._calls_to_wait = max(waited - 1, 0)
            if results is None or expected is None or not (is_hit and expected.can_read(held)):
                self._drop_stale_graphs()
                found = self._graph_for(key, entry, held, call)
                results = runner(held, *call.inputs) if found is None else self._replay(found, call)
        return functools.partial(self.output_of, traced, call, results)

    def after_refusal(self, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        # Small blocks would not repay a trace for these shapes either.
        if reason == CHANGES_TOO_OFTEN and not self._has_large_blocks and self._is_new(self.call_of(args, kwargs)):
            return self.fall_back(f"it was not fused as a whole, since {reason}", *args, **kwargs)
        return self.stock(*args, **kwargs)

    def entry_for(self, key: TraceKey, call: Call) -> TraceEntry:
        if self.traces and key not in self.traces.entries and self._has_large_blocks and self._is_new(call):
            calls = self._calls_by_blocks.pop(key, 0) + 1
            self._calls_by_blocks = newest(self._calls_by_blocks | {key: calls}, MAX_KEYS)
            if calls <= _CALLS_BY_BLOCKS:
                raise Refusal(_NEW_SHAPES)
        return super().entry_for(key, call)

    def _is_new(self, call: Call) -> bool:
        """Returns whether no trace has the call's shapes."""
        made = (entry.result for each in self.traces.entries.values() for entry in each) if self.traces else ()
        return all(type(x) is str or call.axes != [value.shape for value in x.trace.program.inputs] for x in made)

    @functools.cached_property
    def _has_large_blocks(self) -> bool:
        blocks = [part for part in self.module.modules() if patch_of(part, "block")]
        return len(blocks) >= _MIN_BLOCKS and account_for(blocks[-1]).total >= _MIN_BLOCK_WEIGHTS

    def _replay_unchecked(self, found: _DenoiserGraph, call: Call) -> Sequence[Tensor] | None:
        """Replays the graph speculatively, so the GPU works while the guard is checked. A miss drops the result."""
        if found.graph.is_captured and not found.is_random:
            with contextlib.suppress(RuntimeError):  # a weight has no address now
                is_due = layout.would_move([found.held[at] for at in found.weights[:1]])
                if not is_due and found.can_read(found.held):
                    return self._replay(found, call)
        return None

    def _drop_stale_graphs(self) -> None:
        """Frees the weights that the model no longer has, as after offloading or unloading an adapter."""
        self.graphs[:] = [each for each in self.graphs if each.has_current_weights()]

    def _graph_for(self, key: TraceKey, entry: TraceEntry, held: Sequence[Tensor], call: Call) -> _DenoiserGraph | None:
        (traced, runner, *_), device = entry.result, call.inputs[0].device
        if any(value.requires_grad for value in traced.program.outputs):
            return None
        if is_offloaded(self.module) or is_group_offloaded(self.module):
            self.note_fallback("it ran without a graph, since it is offloaded")
            return None
        weights = image_weights(traced.program)
        layout.move([held[at] for at in weights])
        placement = layout.placement_of(held, weights)
        found = next((each for each in self.graphs if each.entry is entry and each.placement == placement), None)
        # One whose weights have gone elsewhere will not be used again.
        others = [x for x in self.graphs if x.entry is not entry or layout.same_addresses(x.placement, placement)]
        others = [x for x in others if x is not found]
        if found is None:
            nbytes, budget = runner.peak_bytes, _MAX_SHARE * _memory_of(device)
            # Graphs of one loop, as for a prompt and a negative one of another length, must not evict each other.
            kept = others[: _MAX_GRAPHS - 1]
            while kept[1:] and nbytes + sum(each.nbytes for each in kept) > budget:
                kept.pop()
            if nbytes + sum(each.nbytes for each in kept) > budget:
                self.note_fallback(_TOO_LARGE)
                return None
            if len(kept) < len(others) and self.traces is not None and not self.traces.spend():
                return None
            self.graphs[:] = others = kept
            with torch.inference_mode(False):
                inputs = [x.detach().clone() for x in call.inputs]
            graph = StaticGraph(functools.partial(runner, held), inputs, device, traced.why_no_graph(device))
            # The side streams that transpose weights should only fill the gaps.
            graph.priority = -any(held[at].is_contiguous() for at in weights)
            is_random = any(node.is_random for node in traced.program.nodes)
            found = _DenoiserGraph(key, entry, held, weights, placement, graph, is_random, nbytes)
        self.graphs[:] = found, *others
        return found

    def _drop_large_graphs(self) -> None:
        """Frees the graphs if they hold much memory. The next loop captures them while its first step runs."""
        with _lock:
            if sum(each.nbytes for each in self.graphs) > memory.MAX_KEPT_BYTES:
                self.graphs.clear()
                torch.cuda.empty_cache()

    def _replay(self, captured: _DenoiserGraph, call: Call) -> list[Tensor]:
        layout.at_loop_end(self._drop_large_graphs)
        with torch.no_grad():
            results = [x.clone() for x in captured.graph(*call.inputs)]
        if captured.graph.why_not is not None:
            self.note_fallback(f"it ran without a graph, since {captured.graph.why_not}")
        return results

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"graphs": [], "_calls_by_blocks": {}}


def _memory_of(device: torch.device) -> float:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else math.inf


def _on_device_of(timestep: Any, sample: Tensor) -> Any:
    if isinstance(timestep, numbers.Integral):
        return torch.full((), int(timestep), device=sample.device)
    is_scalar = type(timestep) is Tensor and timestep.ndim == 0 and not timestep.requires_grad
    if is_scalar and timestep.is_cpu and sample.is_cuda:
        return torch.full((), timestep.item(), dtype=timestep.dtype, device=sample.device)  # a copy would wait
    return timestep
