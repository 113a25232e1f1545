"""A run whose only use is to compile a program's kernels together."""

from collections.abc import Sequence

from torch import Tensor

from megawatt.engines.fusion.program import Program, Runner
from megawatt.runtime.ahead import compiling_ahead, run_aside
from megawatt.runtime.device import interpreting, why_no_triton
from megawatt.runtime.watchers import is_watched

_FEWEST_STEPS = 20


def rehearse(program: Program, inputs: Sequence[Tensor]) -> None:
    """Not if garbage could become an index or a probability, which PyTorch would assert on."""
    if len(program.steps) < _FEWEST_STEPS or interpreting() or why_no_triton(inputs[0]) is not None:
        return
    garbage = program.downstream(x for step in program.steps if not step.name for x in step.outputs if x is not None)
    if (
        not is_watched()
        and all(x.dtype.is_floating_point for x in garbage)
        and not any(step.is_random for step in program.steps)
    ):
        held = {value: value.held for value in program.values() if value.held is not None}
        with compiling_ahead():
            run_aside(Runner(program._replace(inputs=[*program.inputs, *held])), [*inputs, *held.values()])
