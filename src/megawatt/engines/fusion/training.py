"""A program under autograd, cut into regions, since its Python takes longer than its kernels."""

from collections.abc import Sequence

from torch import Tensor

from megawatt.engines.fusion.program import Program, Runner, Value
from megawatt.runtime.tapes.graphed import Graphs
from megawatt.runtime.tapes.region import replayed

# A region frees what it saved, and hands over its weights' gradients, only when its whole backward ends.
_STEPS = 48


class Stretches:
    """Calls a program as its `Runner` does."""

    def __init__(self, program: Program, with_graphs: bool) -> None:
        self.program, self._stretches = program, list[tuple[Program, Runner, set[Value]]]()
        wanted = dict.fromkeys(program.outputs)  # by what comes later
        for start in reversed(range(0, len(program.steps), _STEPS)):
            steps = program.steps[start : start + _STEPS]
            made = dict.fromkeys(value for step in steps for value in step.outputs if value is not None)
            reads = dict.fromkeys(value for step in steps for value in step.reads if value not in made)
            part = Program(list(reads), steps, [value for value in made if value in wanted])
            self._stretches.insert(0, (part, Runner(part), {value for value in reads if value not in wanted}))
            wanted |= reads
        self._identity, self._graphs = object(), [Graphs() if with_graphs else None for _ in self._stretches]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        known = dict(zip(self.program.inputs, tensors, strict=True))

        def tensors_of(values: Sequence[Value]) -> list[Tensor]:
            return [known[value] if value.held is None else value.held for value in values]

        for at, (part, runner, spent) in enumerate(self._stretches):
            given, results = tensors_of(part.inputs), None
            if given and part.outputs:
                results = replayed(runner, (self._identity, at), given, graphs=self._graphs[at])
            known.update(zip(part.outputs, runner(*given) if results is None else results, strict=True))
            for value in spent:
                known.pop(value, None)
        return tensors_of(self.program.outputs)
