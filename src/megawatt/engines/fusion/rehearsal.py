"""A run whose only use is to compile a program's kernels together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megawatt.engines.fusion.program import Program, Runner
from megawatt.runtime.ahead import compiling_ahead
from megawatt.runtime.device import interpreting, why_no_triton
from megawatt.runtime.tapes.region import is_watched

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
        with compiling_ahead():
            run_aside(program, inputs)


def run_aside(program: Program, inputs: Sequence[Tensor]) -> None:
    """In both directions if it trains, on aliases that have no hook or `.grad`. The backward stays on this thread."""
    held = {value: value.held for value in program.values() if value.held is not None}
    aliases = [
        x.detach().requires_grad_(x.requires_grad and torch.is_grad_enabled()) for x in (*inputs, *held.values())
    ]
    outputs = Runner(program._replace(inputs=[*program.inputs, *held]))(*aliases)
    if roots := [x for x in outputs if x.requires_grad]:
        with torch.autograd.set_multithreading_enabled(False), torch._C._DisableAutocast():
            torch.autograd.backward(roots, list(map(torch.zeros_like, roots)))
