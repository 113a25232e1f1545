"""Traces a model's whole forward over our cache, so that the rules fuse across layers and its Python runs once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megawatt.engines.decode.chunks import ChunkView
from megawatt.engines.decode.views import ForwardPlan, PromptView, StepView
from megawatt.graph.call import Call, DynamicSizes
from megawatt.graph.rewriter import Options
from megawatt.graph.rules import PATTERNS, fused
from megawatt.graph.sizes import Condition, Sizes
from megawatt.graph.trace import Trace, trace
from megawatt.graph.tracer import Tracer, active_tracer
from megawatt.graph.whole_slices import WholeSlices
from megawatt.patch.fused import note_outcomes
from megawatt.patch.integrations.transformers.decoding import passes
from megawatt.patch.integrations.transformers.decoding.draft_states import chain_states
from megawatt.patch.integrations.transformers.decoding.forward import ModelForward, View, last_logits
from megawatt.patch.integrations.transformers.decoding.model_guard import ModelGuard
from megawatt.patch.integrations.transformers.decoding.rotary import RotaryNodes
from megawatt.runtime import private
from megawatt.runtime.backends import within_an_op
from megawatt.runtime.launch_modes import launches_are_free
from megawatt.runtime.modes import modes
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay.precompile import precompile

_MASK, _LAST, _VIEW = 2, 3, 4  # among the inputs


class _Traced(NamedTuple):
    conditions: Sequence[Condition]
    result: ForwardPlan | str  # or why there is no trace


class TracedForward:
    """The traces of a forward. One serves all batch sizes and lengths of 2 or more."""

    def __init__(self, forward: ModelForward, guard: ModelGuard, device: torch.device) -> None:
        self._forward, self._guard, self._rotary = forward, guard, RotaryNodes(forward.model)
        self._last = torch.full((1,), -1, device=device)
        self._traces: dict[Hashable, list[_Traced]] = {}
        self._last_plan: tuple[object, ForwardPlan | str] = None, ""

    def plan(self, kind: type[View], rows: int, tokens: int, keys: int) -> ForwardPlan | str:
        """Returns the plan for a view of this kind and these sizes, or why there is none. A chunk packs its rows."""
        if (key := (kind, rows, tokens, keys, modes())) != self._last_plan[0]:
            self._last_plan = key, self._find_or_trace(kind, rows, tokens, keys)
        return self._last_plan[1]

    def _find_or_trace(self, kind: type[View], rows: int, tokens: int, keys: int) -> ForwardPlan | str:
        batch, last = (1, self._last.new_zeros(rows)) if kind is ChunkView else (rows, self._last)
        shapes = ((batch, tokens), torch.int64), ((batch, tokens), torch.int64), ((batch, keys), torch.bool)
        tensors = [self._last.new_empty(shape, dtype=dtype) for shape, dtype in shapes]
        call = _call_of(*tensors, last, object.__new__(kind))
        known = self._traces.setdefault(call.key, [])
        for conditions, result in known:
            if all(condition.holds(call.sizes) for condition in conditions):
                return result
        sizes = Sizes(call.sizes)
        try:
            result = self._fused(self._trace(call, sizes, kind), sizes, kind)
        except Refusal as refusal:
            result = str(refusal)
            if torch.OutOfMemoryError.__name__ in result:
                raise torch.OutOfMemoryError(result) from None
        known.append(_Traced(list(sizes.conditions), result))
        return result

    def _trace(self, call: Call, sizes: Sizes, kind: type[View]) -> Trace:
        view: list[Any] = []
        with self._guard.growing(), private.no_dispatch_modes(), self._rotary.traced(view):
            return trace(partial(self._run, kind, view), call, self._guard, sizes, "proved")

    def _run(self, kind: type[View], view: list[Any], *inputs: Any) -> Tensor:
        tracer, (tokens, positions, mask, last, view[:]) = active_tracer.value, (*inputs[:_VIEW], inputs[_VIEW:])
        assert tracer is not None
        with WholeSlices(tracer), _MayHavePadding(tracer, mask):
            return self._forward.logits(kind, tokens, positions, mask, 1 if kind is StepView else last, view[0])

    def _fused(self, traced: Trace, sizes: Sizes, kind: type[View]) -> ForwardPlan:
        patterns = PATTERNS.intersection(*(patch.patterns for patch in traced.visited))
        if len(precisions := {patch.precision for patch in traced.visited}) != 1:
            raise Refusal("its layers have no patches, or differ in their precision")
        program, found = fused(traced.program, Options(patterns, precisions.pop(), has_dynamic_sizes=True))
        note_outcomes(traced.visited, found)
        if kind is ChunkView:
            passes.require_separate_tokens(program, program.inputs[_MASK], program.inputs[_LAST], sizes.primes[0])
        program = program if kind is PromptView else passes.for_a_step(program, _VIEW, kind is ChunkView)
        chains_states = kind is StepView and chain_states(program, program.inputs[_VIEW])
        eager = (node for node in program.nodes if node.is_eager and any(x.is_tensor for x in (node, *node.reads)))
        return ForwardPlan(
            _CompiledForward(
                program.compile(), traced.held(self._guard), self._last, bool(program.inputs[_MASK].users)
            ),
            next((f"it needs the host for {node.kind}" for node in eager), None),
            kind is PromptView and passes.ignores_padding(traced.program, traced.program.inputs[_MASK]),
            self._rotary.max_short_length,
            chains_states=chains_states,
        )


@dataclass(frozen=True)
class _CompiledForward:
    function: Callable[..., Sequence[Tensor]]
    held: Sequence[Tensor]
    last: Tensor
    reads_mask: bool

    def __call__(self, view: View, tokens: Tensor) -> Tensor:
        last = view.last if isinstance(view, ChunkView) else self.last
        sizes = dict.fromkeys(n for n in (*tokens.shape, view.length, len(last)) if n > 1)  # in the order of `Call`
        arguments = *self.held, tokens, view.positions, view.mask if self.reads_mask else None, last, view, *sizes
        with within_an_op.set_to(True):
            kind = self.function.__code__, launches_are_free(), *((x.shape, x.dtype) for x in self.held)
            precompile(kind, self.function, arguments)
            if isinstance(view, StepView):
                view.discard()  # what the dry run did to its copies of recurrent states
            (logits,) = self.function(*arguments)
        return last_logits(view, logits)


class _MayHavePadding(TorchFunctionMode):
    """Answers `torch.all(mask == 1)` with False. A model asks that only to drop a mask which would change nothing."""

    def __init__(self, tracer: Tracer, mask: Tensor) -> None:
        super().__init__()
        self._tracer, self._mask = tracer, mask

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.all and len(args) == 1 and not kwargs:
            with private.no_torch_functions():
                node, mask = map(self._tracer.value_of, (args[0], self._mask))
            if node.kind in ("eq", "__eq__") and node.args[0] is mask and node.args[1] == 1:
                return False
        return function(*args, **kwargs or {})


def _call_of(*inputs: Any) -> Call:
    return Call(inputs, {}, DynamicSizes())
