"""Patches that run a fused program of their module's forward, with all that its parts do.

The outermost one that can be recorded does the work. Where it cannot, as under checkpointing, its forward runs as it
is, and the patches within take over.
"""

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from megawatt.engines.fusion.program import Program, Runner
from megawatt.engines.fusion.recorder import Unrecordable
from megawatt.engines.fusion.rehearsal import rehearse
from megawatt.engines.fusion.rules import fused
from megawatt.engines.fusion.rules.convolutions import image_weights
from megawatt.engines.fusion.station import Station
from megawatt.engines.fusion.training import Stretches
from megawatt.patch.base import ForwardPatch
from megawatt.patch.call import Call
from megawatt.patch.diffusion.layout import lay_out_for_sampling, lay_out_for_training
from megawatt.patch.diffusion.recordings import Recordings
from megawatt.runtime.watchers import is_traced

_MOST_PROGRAMS = 64


@dataclass
class Fused:
    program: Program
    leaves: list[Any]  # of the output, with the type in the place of each tensor
    tree: Any
    with_graphs: bool
    addresses: list[int] | None = None  # of the module's tensors, when they were last laid out for it
    station: Station | None = None
    has_run: bool = False
    runner: Runner | Stretches = field(init=False)

    def __post_init__(self) -> None:
        self.trains = any(value.requires_grad for value in self.program.outputs)
        self.runner = Stretches(self.program, self.with_graphs) if self.trains else Runner(self.program)
        self.is_random = any(step.is_random for step in self.program.steps)

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if not self.has_run:
            self.has_run = True
            rehearse(self.program, tensors)
        return self.output_of(self.runner(*tensors))

    def output_of(self, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        return tree_unflatten([next(given) if leaf is Tensor else leaf for leaf in self.leaves], self.tree)


class RecordedPatch(ForwardPatch):
    patterns: frozenset[str] = frozenset()  # whose rules it applies
    recordings: Recordings | None = None
    _trained_weights: Any = None  # when they were last laid out for training

    def __init__(self, module: nn.Module, keeps_layout: bool, moves_weights: bool) -> None:
        """`keeps_layout` is for a caller who may depend on the output's, and `moves_weights` for a forward that does
        not depend on theirs.
        """
        super().__init__(module)
        self.keeps_layout, self.moves_weights = keeps_layout, moves_weights

    def owners(self) -> Iterator[nn.Module]:
        yield from ()

    def set_patterns(self, patterns: frozenset[str]) -> None:
        self.patterns, self.recordings = patterns, None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not is_traced():
            try:
                if (call := self._call_of(args, kwargs)).wants_kernels:
                    return self._run(call)
            except Unrecordable as refusal:
                self.note_fallback(f"it was not fused as a whole, since {refusal}")
        return self._unfused(args, kwargs)

    def _unfused(self, args: Any, kwargs: Any) -> Any:
        """Moved weights, and the patches within, would leave an image channels-last that came contiguous."""
        output, first = self.stock(*args, **kwargs), next(iter((*args, *kwargs.values())), None)
        if self.keeps_layout and self.moves_weights and isinstance(first, Tensor) and first.is_contiguous():
            return tree_map_only(Tensor, lambda x: x.contiguous() if x.ndim == first.ndim == 4 else x, output)
        return output

    def _call_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(args, kwargs)

    def _run(self, call: Call) -> Any:
        return self._fused_for(call)(call.tensors)

    def _fused_for(self, call: Call) -> Fused:
        recordings = self.recordings = self.recordings or Recordings(self.module, _MOST_PROGRAMS)
        if self.moves_weights and torch.is_grad_enabled() and _weights_of(recordings) != self._trained_weights:
            with recordings.watch.overlooking():
                lay_out_for_training(self.module.modules())
            self._trained_weights = _weights_of(recordings)
        found: Fused = recordings.get(call.key, lambda: self._fuse(recordings, call))
        if found.addresses != recordings.watch.addresses():
            with recordings.watch.overlooking():
                lay_out_for_sampling(self.module.modules(), image_weights(found.program) * self.moves_weights)
            found.addresses, found.station = recordings.watch.addresses(), None
        return found

    def _fuse(self, recordings: Recordings, call: Call) -> Fused:
        outputs = []

        def forward(args: Any, kwargs: Any) -> list[Tensor]:
            leaves, tree = tree_flatten(self._unfused(args, kwargs))
            if not all(isinstance(leaf, Tensor | numbers.Number | str | None) for leaf in leaves):
                raise Unrecordable("it returns more than tensors")
            outputs.append(([Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves], tree))
            return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        program = recordings.record(call, forward, self.keeps_layout)
        return Fused(fused(program, self.patterns, self.precision), *outputs[0], "graph" in self.patterns)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"recordings": None, "_trained_weights": None}


def _weights_of(recordings: Recordings) -> tuple[list[int], list[bool]]:
    return recordings.watch.addresses(), [x.requires_grad for x in recordings.watch.tensors.values()]


class ResnetPatch(RecordedPatch):
    pattern = "resnet"


class ProcessorPatch(RecordedPatch):
    pattern = "attention"


class FeedForwardPatch(RecordedPatch):
    pattern = "mlp"


class TransformerPatch(RecordedPatch):
    pattern = "block"
