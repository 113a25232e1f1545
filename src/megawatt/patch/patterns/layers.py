"""A whole layer of a transformers model as one region, so that training it runs almost none of its Python."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from megawatt.engines.fusion.recorder import Unrecordable
from megawatt.patch.base import ForwardPatch, has_own_forward, is_plain, patch_of
from megawatt.patch.call import Call
from megawatt.patch.watch import Watch
from megawatt.runtime.ahead import Function, is_first, rehearse
from megawatt.runtime.tapes.graphed import Graphs
from megawatt.runtime.tapes.recorder import Unrepeatable
from megawatt.runtime.tapes.region import replayed
from megawatt.runtime.watchers import is_watched

# A replay skips all that a forward does besides computing, which only these are known not to do.
_LIBRARIES = ("transformers.", "torch.nn.", "peft.", "megawatt.")


class LayerPatch(ForwardPatch):
    pattern = "layer"
    state: "_State | None" = None

    def __init__(self, module: nn.Module, with_graphs: bool) -> None:
        super().__init__(module)
        self.with_graphs = with_graphs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        out, x = None, next(iter((*args, *kwargs.values())), None)
        if torch.is_grad_enabled() and type(x) is Tensor:
            if is_first((type(self.module).__name__, x.dtype, x.shape[-1:], self.precision), x):
                self._rehearse(args, kwargs)
            if not is_watched() and (call := self._call_of(args, kwargs)) is not None:
                out = self._replayed(call)
        return self.stock(*args, **kwargs) if out is None else out[0]

    def _call_of(self, args: Any, kwargs: Any) -> Call | None:
        """None unless the layer is a function of that call and its parameters alone."""
        try:
            call = Call(args, kwargs)
        except Unrecordable:  # a cache, as a rule
            return None
        if call.wants_kernels and (self.state is None or not self.state.watch.is_current()):
            self.state = _State(self.module)
        return call if call.wants_kernels and self.state and self.state.can_replay else None

    def _rehearse(self, args: Any, kwargs: Any) -> None:
        """A cache changes no kernel of training."""
        uncached = kwargs | dict.fromkeys(kwargs.keys() & {"past_key_values"})
        if (call := self._call_of(args, uncached)) is not None:
            rehearse(*self._as_function(call))

    def _replayed(self, call: Call) -> Sequence[Tensor] | None:
        state = self.state
        assert state is not None
        # A recording costs many calls, which shapes that come back only now and then would never repay. Graphs also
        # cost memory, which must not be taken in the middle of a run because a length came twice by chance.
        repeats = state.recent.count(call.key)
        state.recent.append(call.key)
        graphs = state.graphs if self.with_graphs and repeats == state.recent.maxlen else None
        function, tensors = self._as_function(call)
        return replayed(function, (state.identity, call.key), tensors, counts=repeats > 0, graphs=graphs)

    def _as_function(self, call: Call) -> tuple[Function, Sequence[Tensor]]:
        """Of the call's tensors and then the parameters, and those."""
        state, count = self.state, len(call.tensors)
        assert state is not None

        def function(*tensors: Tensor) -> list[Tensor]:
            args, kwargs = call.with_tensors(tensors[:count])
            parameters = dict(zip(state.parameters, tensors[count:], strict=True))
            try:
                with state.watch.unchanging(), _reparametrize_module(self.module, parameters, tie_weights=True):
                    out = self.stock(*args, **kwargs)
            except Unrecordable as refusal:
                raise Unrepeatable from refusal
            if type(out) is not Tensor:
                raise Unrepeatable
            return [out]

        return function, (*call.tensors, *state.parameters.values())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"state": None}


class _State:
    """A layer as it is, until anything about it changes."""

    def __init__(self, layer: nn.Module) -> None:
        self.watch, self.identity, self.parameters = Watch(layer), object(), dict(layer.named_parameters())
        self.recent: deque[Hashable] = deque(maxlen=3)
        self.graphs = Graphs()
        self.can_replay = (
            self.watch.why_unrecordable() is None
            and all(type(module).__module__.startswith(_LIBRARIES) for module in self.watch.modules)
            and all(map(is_plain, self.parameters.values()))
        )


def find(root: nn.Module) -> Iterator[nn.Module]:
    """The innermost items of a list of modules that hold a block."""
    stacks = (module for module in root.modules() if isinstance(module, nn.ModuleList))
    layers = dict.fromkeys(layer for stack in stacks for layer in stack if _holds_block(layer))
    for layer in layers:
        if not has_own_forward(layer) and not any(part in layers for part in layer.modules() if part is not layer):
            yield layer


def _holds_block(layer: nn.Module | None) -> bool:
    known = layer is not None and type(layer).__module__.startswith("transformers.")
    return known and any(patch_of(part, "block") for part in layer.modules())  # type: ignore[union-attr]
