"""Takes out of a program what it does twice, and what is the same in every call."""

from typing import Any

import torch

from megawatt.engines.fusion.program import Program, Runner, Step, Value
from megawatt.runtime.tapes.tape import maker_of


def tidied(program: Program) -> Program:
    program = _without_repeats(program)
    changing = program.downstream(value for value in program.values() if value.step is None)
    constants = program.handed_to(changing)
    with torch.no_grad():
        made = Runner(program.between([], constants))()
    for value, tensor in zip(constants, made, strict=True):
        value.step, value.held, value.is_constant = None, tensor, True
    # Only a result that had memory of its own can have lost it, but a copy is harmless to the others.
    steps, outputs, seen = list(program.steps), list[Value](), set[Value]()
    for value in program.outputs:
        outputs.append(value if value.base.step is not None and value.base not in seen else Value.like(value))
        if outputs[-1] is not value:
            steps.append(Step(torch.clone, (value,), outputs=outputs[-1:]))
        seen.add(value.base)
    return Program(program.inputs, steps, outputs).between(program.inputs, outputs)


def _without_repeats(program: Program) -> Program:
    """Each block of a U-Net activates the time embedding for itself, for one."""
    earlier, same = dict[tuple[Any, str], Step](), dict[Value | None, Any]()
    for step in program.steps:
        make = maker_of((step.args, step.kwargs), lambda leaf: _replacement(same, leaf))
        if make is not None:
            step.args, step.kwargs = make(())
        first = earlier.setdefault((step.function, repr((step.args, step.kwargs))), step)
        if first is not step and not step.is_random:
            same.update(zip(step.outputs, first.outputs, strict=True))
    return program._replace(outputs=[same.get(value, value) for value in program.outputs])


def _replacement(same: dict[Value | None, Any], leaf: Any) -> Any:
    return (lambda _: same[leaf]) if isinstance(leaf, Value) and leaf in same else None
