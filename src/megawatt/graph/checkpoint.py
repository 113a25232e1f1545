"""Runs a fused program as an activation checkpoint: it saves its input, and recomputes in its backward."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megawatt.graph import tiling
from megawatt.graph.locality import TokenAxes
from megawatt.graph.sharing import sharers_of
from megawatt.runtime.ir import Program, Value, upstream
from megawatt.runtime.replay.checkpoint import replayed_checkpoint


def can_recompute(program: Program) -> bool:
    """Returns whether one launch plan can hold the program, after the nodes that only unpack its arguments."""
    eager = [node for node in program.nodes if node.is_eager]
    is_plain = not any(node.is_effect or any(x.is_tensor for x in (node, *node.reads)) for node in eager)
    return is_plain and program.inputs[0].is_tensor and all(x.is_tensor and not x.is_input for x in program.outputs)


def is_one_node(program: Program) -> bool:
    """Returns whether the outputs can be those of one autograd node, since none is computed from another's memory."""
    bases = [x.base for x in _results_of(program)]
    earlier = upstream(value for x in bases for value in x.reads)
    return len(bases) == 1 or (len(set(bases) - earlier) == len(bases) and not any(x.is_input for x in bases))


def _results_of(program: Program) -> list[Value]:
    """Returns the outputs, or the one tensor that they are all cut from, as the text and the image may be."""
    first, *others = outputs = list(program.outputs)
    are_slices = all(x.kind == "__getitem__" and x.reads == first.reads[:1] and not x.base.is_input for x in outputs)
    return first.reads if others and are_slices else outputs


class CheckpointedProgram:
    """A program whose forward and backward are one autograd node. It saves its first input, or all of them."""

    def __init__(self, program: Program, axes: TokenAxes | None, saves_all: bool) -> None:
        self._program, self._axes, results = program, axes if len(program.outputs) == 1 else None, _results_of(program)
        slices = [x for x in program.outputs if x not in results]
        saved = [x for x in program.inputs if x.is_tensor] if saves_all else program.inputs[:1]
        # A seed is kept, which costs less than restoring the generator to draw it again.
        nodes = [node for node in program.nodes if not (node.is_eager or node.kind == "seed" or node in slices)]
        inside = set(nodes)
        reads = list(dict.fromkeys([*saved, *(x for node in nodes for x in node.reads if x not in inside)]))
        self._arguments = program.between(program.inputs, reads).compile()
        self._body = Program((), reads, nodes, results).compile()
        self._outputs, self._saved = Program((), results, slices, program.outputs).compile(), len(saved)
        self.sharers = sharers_of(self._body)

    def __call__(
        self, held: Sequence[Tensor], inputs: Sequence[Any], replays: bool, with_graphs: bool, at_once: bool
    ) -> Sequence[Tensor]:
        x, *others = inputs
        if self.is_tiled(x):
            return checkpoint(lambda x: self._tiled(held, (x, *others)), x, use_reentrant=False)  # type: ignore[no-any-return]
        arguments, body, count = self._arguments(*held, *inputs), self._body, self._saved
        graphs, rest = self.sharers.graphs if with_graphs else None, arguments[count:]
        found = replays and replayed_checkpoint(body, self.sharers.identity, arguments, count, graphs, at_once)
        found = found or checkpoint(lambda *saved: body(*saved, *rest), *arguments[:count], use_reentrant=False)
        return self._outputs(*found)

    def is_tiled(self, x: Tensor) -> bool:
        widest = 0 if self._axes is None else x.shape[:-1].numel() * self._axes.widest
        return widest > tiling.MAX_UNTILED and self._tiled.can_run

    @functools.cached_property
    def _tiled(self) -> tiling.TiledProgram:
        assert self._axes is not None
        return tiling.TiledProgram(self._program, self._axes)
