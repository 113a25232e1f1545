"""A program with inputs at fixed addresses, replayed as a CUDA graph where that can be."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.engines.fusion.lanes import Forked
from megawatt.engines.fusion.program import Program, Runner
from megawatt.engines.fusion.rehearsal import rehearse
from megawatt.runtime.graphs import Graph, preparing_a_graph


class Station:
    """`run` reads `inputs`, and gives results that the next run overwrites. The first input is the sample.

    The inputs must hold valid values from the start.
    """

    def __init__(self, program: Program, inputs: Sequence[Tensor]) -> None:
        self.inputs, self._runner = inputs, Runner(program)
        self._graph: Graph | None = None
        self._stream: Any = None
        self.why_no_graph: str | None = None
        device = inputs[0].device
        if device.type != "cuda" or not program.stays_on(device):
            self.why_no_graph = "not all of its tensors are on one GPU"
        else:
            self._forked = Forked(program, device)
            with preparing_a_graph():
                rehearse(program, inputs)

    def take_turn(self) -> None:
        """Before each use, which may come on another stream than the last."""
        stream = torch.cuda.current_stream(self.inputs[0].device) if self.inputs[0].is_cuda else None
        if stream is not None and self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
        self._stream = stream

    def run(self) -> Sequence[Tensor]:
        if self.why_no_graph is not None:
            return self._runner(*self.inputs)
        if self._graph is not None:
            return self._graph.replay()  # type: ignore[no-any-return]
        graph = Graph(self.inputs[0].device)
        results: Sequence[Tensor] = graph.run_and_capture(functools.partial(self._forked, *self.inputs))
        self._graph, self.why_no_graph = graph, graph.why_not
        return results
