"""Runs what does not depend on the sample on other streams. Those are hundreds of kernels that fill no card."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.engines.fusion.program import Program, Runner, Step, Value, upstream
from megawatt.runtime.graphs import stream_for

# A small kernel beside a persistent one delays it, so they should all end early. Each stream costs a cuBLAS workspace.
_LANES = 4


class Split(NamedTuple):
    trunk: Program  # what several lanes need
    lanes: Sequence[Program]  # each reads the inputs, and then the trunk's outputs
    main: Program  # reads the inputs, and then each lane's outputs


def split(program: Program) -> Split:
    """The first input is the sample. Lanes are in the order in which the main part needs them."""
    handed = program.handed_to(program.downstream(program.inputs[:1]))
    bases = {base: at for at, base in enumerate(dict.fromkeys(value.base for value in handed))}
    pieces = [[x for x in handed if bases[x.base] * _LANES // len(bases) == lane] for lane in range(_LANES)]
    pieces = [piece for piece in pieces if piece]
    users = Counter(step for piece in pieces for step in upstream(piece))
    shared: list[Value] = [x for step in program.steps if users[step] > 1 for x in step.outputs if x is not None]
    lanes = [program.between([*program.inputs, *shared], piece) for piece in pieces]
    main = program.between([*program.inputs, *itertools.chain(*pieces)], program.outputs)
    return Split(program.between(program.inputs, shared), lanes, main)


class Forked:
    def __init__(self, program: Program, device: torch.device) -> None:
        trunk, lanes, main = split(program)
        self.device, self.streams = device, [stream_for(self, device) for _ in lanes]
        pending, steps = dict(zip(self.streams, lanes, strict=True)), list[Step]()
        for step in main.steps:
            for stream in [stream for stream, lane in pending.items() if set(lane.outputs).intersection(step.reads)]:
                del pending[stream]
                steps.append(Step(_wait_for, (stream,)))
            steps.append(step)
        self.trunk, self.lanes, self.main = Runner(trunk), list(map(Runner, lanes)), Runner(main._replace(steps=steps))

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        # What crosses between streams is held to the end, so that no stream reuses memory that another still reads.
        own, handed = torch.cuda.current_stream(self.device), list[Tensor]()
        first = self.streams[0] if self.streams else own
        first.wait_stream(own)
        try:
            with torch.cuda.stream(first):
                shared = self.trunk(*inputs)
            for stream in self.streams[1:]:
                stream.wait_stream(first)
            for stream, lane in zip(self.streams, self.lanes, strict=True):
                with torch.cuda.stream(stream):
                    handed += lane(*inputs, *shared)
            return self.main(*inputs, *handed)
        finally:
            for stream in self.streams:
                own.wait_stream(stream)


def _wait_for(stream: torch.cuda.Stream) -> None:
    torch.cuda.current_stream(stream.device).wait_stream(stream)
