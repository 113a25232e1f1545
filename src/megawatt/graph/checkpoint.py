"""Runs a fused program as an activation checkpoint: it saves its first input, and recomputes in its backward."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megawatt.graph import tiling
from megawatt.graph.locality import TokenAxes
from megawatt.graph.sharing import sharers_of
from megawatt.runtime.ir import Program
from megawatt.runtime.replay.checkpoint import replayed_checkpoint


def can_recompute(program: Program) -> bool:
    """Returns whether one launch plan can hold the program, after the nodes that only unpack its arguments."""
    eager = [node for node in program.nodes if node.is_eager]
    is_plain = not any(node.is_effect or any(x.is_tensor for x in (node, *node.reads)) for node in eager)
    return is_plain and program.inputs[0].is_tensor and all(x.is_tensor and not x.is_input for x in program.outputs)


class CheckpointedProgram:
    """A program of one output, whose forward and backward are one autograd node."""

    def __init__(self, program: Program, axes: TokenAxes | None) -> None:
        self._program, self._axes = program, axes
        # A seed is kept, which costs less than restoring the generator to draw it again.
        nodes = [node for node in program.nodes if not (node.is_eager or node.kind == "seed")]
        inside = set(nodes)
        reads = list(dict.fromkeys([program.inputs[0], *(x for node in nodes for x in node.reads if x not in inside)]))
        self._arguments = program.between(program.inputs, reads).compile()
        self._body = Program((), reads, nodes, program.outputs).compile()
        self.sharers = sharers_of(self._body)

    def __call__(
        self, held: Sequence[Tensor], inputs: Sequence[Any], replays: bool, with_graphs: bool, at_once: bool
    ) -> Sequence[Tensor]:
        x, *others = inputs
        if self.is_tiled(x):
            return checkpoint(lambda x: self._tiled(held, (x, *others)), x, use_reentrant=False)  # type: ignore[no-any-return]
        _, *rest = arguments = self._arguments(*held, *inputs)
        graphs = self.sharers.graphs if with_graphs else None
        found = replays and replayed_checkpoint(self._body, self.sharers.identity, arguments, graphs, at_once)
        return found or checkpoint(lambda x: self._body(x, *rest), x, use_reentrant=False)

    def is_tiled(self, x: Tensor) -> bool:
        widest = 0 if self._axes is None else x.shape[:-1].numel() * self._axes.widest
        return widest > tiling.MAX_UNTILED and self._tiled.can_run

    @functools.cached_property
    def _tiled(self) -> tiling.TiledProgram:
        assert self._axes is not None
        return tiling.TiledProgram(self._program, self._axes)
