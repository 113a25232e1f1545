"""A whole layer of a transformers model as one region, so that training it runs almost none of its Python."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from megawatt.engines.fusion.recorder import Unrecordable
from megawatt.patch.base import ForwardPatch, has_own_forward, is_plain, patch_of
from megawatt.patch.call import Call, is_observed
from megawatt.patch.watch import Watch
from megawatt.runtime.tapes.graphed import Graphs
from megawatt.runtime.tapes.recorder import Unrepeatable
from megawatt.runtime.tapes.region import is_watched, replayed

# A replay skips all that a forward does besides computing, which only these are known not to do.
_LIBRARIES = ("transformers.", "torch.nn.", "peft.", "megawatt.")


class LayerPatch(ForwardPatch):
    pattern = "layer"
    state: "_State | None" = None

    def __init__(self, module: nn.Module, with_graphs: bool) -> None:
        super().__init__(module)
        self.with_graphs = with_graphs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        out = None
        if torch.is_grad_enabled() and not (is_watched() or is_observed()):
            try:
                call = Call(args, kwargs)
            except Unrecordable:  # a cache, as a rule
                return self.stock(*args, **kwargs)
            out = self._replayed(call) if call.wants_kernels else None
        return self.stock(*args, **kwargs) if out is None else out[0]

    def _replayed(self, call: Call) -> Sequence[Tensor] | None:
        if self.state is None or not self.state.watch.is_current():
            self.state = _State(self.module)
        state, count = self.state, len(call.tensors)
        if not state.can_replay:
            return None

        def on_tensors(*tensors: Tensor) -> list[Tensor]:
            try:
                with state.watch.unchanging():
                    out = self._run_on(state, call.with_tensors(tensors[:count]), tensors[count:])
            except Unrecordable as refusal:
                raise Unrepeatable from refusal
            if type(out) is not Tensor:
                raise Unrepeatable
            return [out]

        # A recording costs many calls, which shapes that come back only now and then would never repay.
        recurs = call.key in state.recent
        state.recent.append(call.key)
        tensors, graphs = (*call.tensors, *state.parameters.values()), state.graphs if self.with_graphs else None
        return replayed(on_tensors, (state.identity, call.key), tensors, counts=recurs, graphs=graphs)

    def _run_on(self, state: "_State", arguments: Any, parameters: Sequence[Tensor]) -> Any:
        with _reparametrize_module(self.module, dict(zip(state.parameters, parameters, strict=True)), tie_weights=True):
            return self.stock(*arguments[0], **arguments[1])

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
