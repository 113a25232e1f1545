"""The patch that replays a fused trace of its module's forward, with all that its parts do.

The outermost module that can be traced does the work. Where one cannot, its forward runs as it is, and the patches
within take over.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megawatt.graph.call import Call, DynamicSizes
from megawatt.graph.guard import Guard
from megawatt.graph.locality import TokenAxes, token_axes
from megawatt.graph.obstacles import Obstacle, near_misses, of_a_refusal
from megawatt.graph.origin import is_library
from megawatt.graph.rewriter import Options
from megawatt.graph.rules import PATTERNS, fused, with_tokens_in_rows
from megawatt.graph.runner import Runner
from megawatt.graph.sizes import Sizes
from megawatt.graph.trace import Trace, trace
from megawatt.graph.tracer import Tracer, active_tracer
from megawatt.graph.traces import TraceEntry, Traces
from megawatt.patch import floor
from megawatt.patch.base import ForwardPatch, is_plain, patch_of, record_of, why_a_part_must_be_called
from megawatt.patch.flat.batch import FlatBatch, active_batch
from megawatt.patch.flat.hidden import FlatHidden, plain
from megawatt.patch.integrations import collector, hooks, sharding
from megawatt.patch.integrations.layers import is_compressed
from megawatt.patch.stock_scope import runs_stock
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.device import why_no_triton
from megawatt.runtime.forcing import forcing
from megawatt.runtime.ir import Program
from megawatt.runtime.modes import checkpointing, may_be_reentrant
from megawatt.runtime.private import has_global_hooks, no_dispatch_modes
from megawatt.runtime.refusal import Refusal

MAX_KEYS = 64
_NO_CONTEXT = contextlib.nullcontext()
_NO_TENSOR = "its first argument is no tensor"
_LOGITS_ARE_SEEN = "your code may read the router logits"
# (the call's key, may be under a reentrant checkpoint, is under a checkpoint). A plain tuple is the cheapest to build.
TraceKey = tuple[Hashable, bool, bool]


class FusedTrace(NamedTuple):
    trace: Trace
    runner: Runner
    axes: TokenAxes | str  # or why its tokens must stay in place
    routers: int  # how many of its outputs, the last ones, are router logits


class FusedPatch(ForwardPatch):
    """A patch that traces its module's forward, fuses the trace and replays it.

    With a `width_axis`, one trace serves all batch sizes and lengths. Without, each shape has its own.
    """

    patterns: frozenset[str] = frozenset()  # whose rules it applies
    traces: Traces | None = None
    shares_kv = False
    has_floor = True  # stock code is the cheaper for a small input

    def __init__(self, module: nn.Module, pattern: str, width_axis: int | None = -1) -> None:
        super().__init__(module)
        self.pattern, self.floor = pattern, floor.Floor(module, replays=pattern == "block")
        self.parameters = list(inspect.signature(type(module).forward).parameters)[1:]
        self.dynamic = None if width_axis is None else DynamicSizes(width_axis, self.parameters)
        self.is_users = self.dynamic is not None and not is_library(type(module).forward)
        self.obstacles: set[Obstacle] = set()

    def set_patterns(self, patterns: frozenset[str]) -> None:
        self.patterns, self.traces = patterns, None
        # A layer with a rope is of the kind that decomposes its norms too, so fusing it saves most of its launches.
        self.floor.decodes = any(patch_of(part, "rope") for part in self.module.modules())
        # Stock code expands every quantised expert, however few tokens there are.
        if any(getattr(patch_of(part, "experts"), "is_packed", False) for part in self.module.modules()):
            self.has_floor = False

    @property
    def options(self) -> Options:
        patterns, is_dynamic = self.patterns & PATTERNS, self.dynamic is not None
        options = Options(patterns, self.precision, is_dynamic, attention_precision=self.attention_precision)
        return options._replace(is_users=self.is_users)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else next(iter(kwargs.values()), None)
        if not isinstance(x, Tensor) and (x := self.tensor_within(args, kwargs)) is None:
            self._note_refusal(_NO_TENSOR)
            return self.after_refusal(_NO_TENSOR, *args, **kwargs)
        if (reason := why_no_triton(x)) is not None and not any(forcing()):
            return self.fall_back(reason, *args, **kwargs)
        if hooks.checkpoints_in_forward(self.module):
            if hooks.has_our_checkpoint(self.module):
                return self.stock(*args, **kwargs)
            if self.previous is None:  # which would otherwise run twice
                with hooks.checkpointing_around(self, self.module):
                    return self.stock(*args, **kwargs)
        if active_batch.value is not None and (result := self._within_stack(args, kwargs, False)) is not None:
            return result
        if type(x) is FlatHidden:
            args, kwargs = tuple(map(plain, args)), {name: plain(each) for name, each in kwargs.items()}
        has_floor = self.has_floor and self.dynamic is not None and not self.precision
        if has_floor and self.floor.applies(x, self.module.training):
            return self.fall_back(floor.REASON, *args, **kwargs)
        try:
            call = self.call_of(args, kwargs)
            key = call.key, may_be_reentrant(self.module.training), (is_checkpointed := checkpointing())
            with collector.as_in_the_forward(self) if is_checkpointed else _NO_CONTEXT:
                replay = self.replay_of(key, call)
        except Refusal as refusal:
            reason = str(refusal)
        else:
            BackendLog.note(set())  # counts as ours even if no kernel runs
            return replay()
        self._note_refusal(reason)
        if has_floor and self.floor.is_small(x):
            self.floor.back_off()
            return self.fall_back(floor.REASON, *args, **kwargs)
        return self.after_refusal(reason, *args, **kwargs)

    def tensor_within(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Returns the tensor by which to judge a call whose first argument is none, if such a call can be traced."""
        return None

    def after_refusal(self, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the module's own forward, in which the patches of its parts take over."""
        return self.stock(*args, **kwargs)

    def checkpointed(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs a call as its own activation checkpoint. Returns None, having run nothing, if it cannot."""
        if runs_stock() or not self.enabled or (why_no_triton(args[0]) and not any(forcing())):
            return None
        with self.backend_log:
            return self.as_checkpoint(args, kwargs)

    def as_checkpoint(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._within_stack(args, kwargs, True)

    def _within_stack(self, args: Sequence[Any], kwargs: dict[str, Any], checkpoints: bool) -> Any:
        """Runs a call flat, or as a checkpoint, or both. Returns None if it does neither."""
        if not args or self.dynamic is None or checkpointing() or may_be_reentrant(True):
            return None
        x, batch = args[0], active_batch.value
        is_part = batch is not None and self.module in batch.parts
        is_small = is_part and not checkpoints and self.floor.is_small(x)
        if not (batch and is_part and batch.takes(x, (*args[1:], *kwargs.values()), is_small)):
            batch = None
            # Stock code is cheaper than a checkpoint that no other layer or step replays.
            if not checkpoints or self.floor.applies(x, True):
                return None
        try:
            call = self.call_of(args, kwargs) if batch is None else self.flat_call_of(args, kwargs)
            guard, _, (traced, runner, axes, routers) = self.entry_for((call.key, False, checkpoints), call)
        except Refusal as refusal:
            _note_not_flat(batch, str(refusal))
            return None
        if checkpoints and not runner.can_checkpoint:
            _note_not_flat(batch, "a layer cannot be its own checkpoint")
            return None
        BackendLog.note(set())
        # The layer's own gradient would not pass through the logits that a flat row gives the caller.
        if routers and batch is not None and batch.on_read is None:
            axes = _LOGITS_ARE_SEEN
        if batch is not None and not isinstance(axes, str) and axes.has_masks:
            return self.output_of(traced, call, batch.run(runner, axes, traced.held(guard), call, checkpoints))
        if x.shape[0] != x.shape[1]:  # or it is this call alone that cannot
            _note_not_flat(batch, axes if isinstance(axes, str) else "its attention does not take the model's mask")
        if not checkpoints or len(traced.program.outputs) > 1 + routers:
            return None
        results = runner.checkpointed(traced.held(guard), *map(plain, call.inputs), *call.sizes)
        return self.output_of(traced, call, results)

    def monitored(self, *args: Any, **kwargs: Any) -> Any:
        if (tracer := active_tracer.value) is None:
            return self.stock(*args, **kwargs)
        outer, tracer.scope, tracer.visited[self] = tracer.scope, (*tracer.scope, self), None
        try:
            return self.traced(tracer, args, kwargs)
        finally:
            tracer.scope = outer

    def traced(self, tracer: Tracer, args: Any, kwargs: Any) -> Any:
        return self.stock(*args, **kwargs)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        # Another pattern's patch of the same module would only try again.
        run = self.previous.stock if isinstance(self.previous, FusedPatch) else super().stock
        return run(*args, **kwargs)

    def call_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        return Call(args, kwargs, self.dynamic)

    def flat_call_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        return self.call_of(args, kwargs)

    def output_of(self, traced: Trace, call: Call, results: Sequence[Any]) -> Any:
        if type(result := traced.output_of(results)) is not collector.WithRouterLogits:
            return result
        collector.add_router_logits(result.logits)
        return result.output

    def replay_of(self, key: TraceKey, call: Call) -> Callable[[], Any]:
        """Returns a function that gives the call's result. Raises Refusal if there is none."""
        guard, _, (traced, runner, *_) = self.entry_for(key, call)
        return lambda: self.output_of(traced, call, runner(traced.held(guard), *call.inputs, *call.sizes))

    def entry_for(self, key: TraceKey, call: Call) -> TraceEntry:
        _, keeps_rng_stream, _ = key
        self.traces = self.traces or self.new_traces()
        return self.traces.get(key, call, functools.partial(self._fuse, call, keeps_rng_stream))

    def new_traces(self) -> Traces:
        return Traces(self.module, MAX_KEYS)

    def why_stock(self) -> set[str]:
        made = [entry.result for each in self.traces.entries.values() for entry in each] if self.traces else []
        reasons = {why for each in made if type(each) is FusedTrace for why in each.runner.why_no_graphs()}
        return self.fallbacks | {f"it ran without a graph, since {why}" for why in reasons}

    def ready_to_trace(self, guard: Guard) -> contextlib.AbstractContextManager[Any]:
        """Returns the context to trace in. Raises Refusal if the module's parts do not allow a trace."""
        require_bare_parts(self.module, guard)
        return _NO_CONTEXT

    def _fuse(self, call: Call, keeps_rng_stream: bool, guard: Guard, sizes: Sizes) -> FusedTrace:
        try:
            with self.ready_to_trace(guard):
                traced = trace(collector.returning_router_logits(self.monitored), call, guard, sizes, "proved")
        except Refusal as refusal:
            self.obstacles.update(of_a_refusal(refusal))
            raise
        result = traced.output_of(traced.program.outputs)
        routers = len(result.logits) if type(result) is collector.WithRouterLogits else 0
        # A checkpoint's recomputation must find the same program, even if the hook has gone.
        is_hooked = hooks.hooks_see_output(self.module) and not checkpointing()
        options = self.options._replace(keeps_rng_stream=keeps_rng_stream, is_hooked=is_hooked)
        program, found = fused(traced.program, options._replace(has_dynamic_sizes=call.dynamic is not None))
        self.obstacles.update(near_misses(traced.program) if self.is_users else ())
        axes = token_axes(with_tokens_in_rows(traced.program), sizes, self.shares_kv, routers)
        runner = self.runner_of(program, None if isinstance(axes, str) else axes)
        note_outcomes(traced.visited, found)
        return FusedTrace(traced._replace(program=program), runner, axes, routers)

    def runner_of(self, program: Program, axes: TokenAxes | None) -> Runner:
        return Runner(program, "graph" in self.patterns, self.dynamic is None, axes)

    def _note_refusal(self, reason: str) -> None:
        if self.has_run or self.dynamic is None:
            self.fallbacks.add(f"it was not fused as a whole, since {reason}")
        elif self.why_never != reason:
            for patch in record_of(self.module).patches.values():
                if patch is self or patch.pattern == "rope":
                    patch.note_outcome(reason)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"traces": None}


def note_outcomes(visited: Sequence[FusedPatch], found: set[tuple[str, Any]]) -> None:
    """Tells each patch that a trace passed through whether the rules fused something of it."""
    for site in visited:
        patterns = {pattern for pattern, patch in found if patch is site}
        for patch in record_of(site.module).patches.values():
            if patch.pattern == "rope":
                patch.note_outcome(None if "rope" in patterns else "its forward has no rotation that a rule knows")
            elif isinstance(patch, FusedPatch):
                is_idle = not patterns and patch.pattern in PATTERNS  # the others gain without a rule
                patch.note_outcome("its forward has nothing that a rule knows" if is_idle else None)


def _note_not_flat(batch: FlatBatch | None, reason: str) -> None:
    if batch is not None:
        batch.why_not = reason


def require_bare_parts(
    module: nn.Module, guard: Guard, why_called: Callable[[nn.Module], str | None] = why_a_part_must_be_called
) -> None:
    """Raises Refusal if a part is hooked or wrapped. A hook may have effects that a stopped trace would not undo."""
    if sharding.gatherer_of(module) == sharding.ZERO_3:
        raise Refusal(sharding.ONE_BY_ONE)
    guard.add_reader(lambda: bool(has_global_hooks()))
    guard.add_reader(collector.collected_outputs)
    for part in guard.modules:
        if "_diffusers_hook" in vars(part) or hooks.is_offloaded(part):
            guard.add_reader(functools.partial(hooks.kinds_of_hooks, part))
    if (reason := why_called(module)) is not None:
        raise Refusal(reason)


def rules_match(pattern: str, function: Callable[..., Any], root: nn.Module, call: Call) -> bool:
    """Returns whether the pattern's own rules find something in a call. Raises Refusal if it has no trace."""
    with torch.no_grad(), no_dispatch_modes():
        traced = trace(function, call, Guard(root), Sizes(call.sizes), "proved")
        return (pattern, None) in fused(traced.program, Options(frozenset([pattern]), has_dynamic_sizes=True))[1]


class Prover:
    """A checker that traces a pattern's candidates before they are patched, one of each kind."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, bool | str] = {}

    def fuses(self, patch: FusedPatch, width: int) -> bool:
        """Returns whether the pattern's rules fuse something in the module. Raises Refusal if it cannot be traced.

        A module with parts that are not plain is accepted here, and judged when it is called.
        """
        module = patch.module
        weights = list(module.parameters())
        are_plain = all(is_plain(x) and not x.is_meta for x in weights) and not any(
            map(is_compressed, module.modules())
        )
        if why_a_part_must_be_called(module) or not are_plain:
            return True
        kind = tuple(map(_kind_of, module.modules()))
        if kind not in self._verdicts:
            x = weights[0].new_zeros(1, 2, width) if weights else torch.zeros(1, 2, width, device="cpu")
            forward = functools.partial(type(module).forward, module)
            try:
                self._verdicts[kind] = rules_match(patch.pattern, forward, module, Call((x,), {}, patch.dynamic))
            except Refusal as refusal:
                self._verdicts[kind] = str(refusal)
        if isinstance(verdict := self._verdicts[kind], str):
            raise Refusal(verdict)
        return verdict


def _kind_of(module: nn.Module) -> Hashable:
    settings = (value for value in vars(module).values() if callable(value) or isinstance(value, str | float | bool))
    return type(module), *map(repr, settings), *(x.shape for x in module.parameters(recurse=False))
