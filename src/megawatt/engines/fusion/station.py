"""A program with inputs at fixed addresses, replayed as a CUDA graph where that can be."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.engines.fusion.program import Program, Runner, Step
from megawatt.engines.fusion.rehearsal import rehearse
from megawatt.runtime.graphs import Graph, preparing_a_graph, stream_for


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
        if device.type != "cuda" or any(x.device != device and not x.is_constant for x in program.values()):
            self.why_no_graph = "not all of its tensors are on one GPU"
        else:
            self._forked = _Forked(program, device)
            with preparing_a_graph():
                rehearse(program, self._runner, inputs)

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


class _Forked:
    """Runs what does not depend on the sample on a second stream. Those are hundreds of kernels that fill no card."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self.stream = stream_for(self, device)
        handed = program.handed_to(program.downstream(program.inputs[:1]))
        ahead = list(program.between(program.inputs, handed).steps)
        main = program.between([*program.inputs, *handed], program.outputs)
        places = {step: at for at, step in enumerate(ahead)}
        steps, marks, reached = list[Step](), list[tuple[int, Step]](), 0
        for step in main.steps:
            needed = max((places[x.step] + 1 for x in step.reads if x.step in places), default=0)
            if needed > reached:
                # Few edges between the streams, since each costs more than one within a stream.
                reached, event = min(needed + reached, len(ahead)), torch.cuda.Event()
                marks.append((reached, Step(event.record)))
                steps.append(Step(event.wait))
            steps.append(step)
        for at, mark in reversed(marks):
            ahead.insert(at, mark)
        self.ahead, self.main = Runner(Program(program.inputs, ahead, handed)), Runner(main._replace(steps=steps))

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        own = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(own)
        try:
            with torch.cuda.stream(self.stream):
                handed = self.ahead(*inputs)  # held to the end, so that the other stream is done with them
            return self.main(*inputs, *handed)
        finally:
            own.wait_stream(self.stream)
