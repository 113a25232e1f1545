"""Splits a denoiser into what is done once for a call, once for all the timesteps together, and in each step."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.ir import Program, Value

_LARGEST_TABLE = 256 << 20  # bytes
_ALIGNMENT = 128


class Hoisted:
    """Splits a program whose inputs are the sample, the timestep and the conditioning.

    `main` reads the sample, then the values `by_step`, and then the `fixed` ones.
    """

    def __init__(self, program: Program, steps: int) -> None:
        sample, timestep, *conditioning = program.inputs
        timed = program.downstream([timestep])
        for sources in ([sample], [sample, timestep]):
            handed = program.handed_to(program.downstream(sources))
            self.by_step = [value for value in handed if value in timed]
            if steps * sum(map(_padded_bytes, self.by_step)) <= _LARGEST_TABLE:
                break
        main = program.between([*program.inputs, *handed], program.outputs)
        read = {*main.outputs, *(value for node in main.nodes for value in node.reads)}
        self.by_step += [timestep] * (timestep in read)
        self.fixed = [value for value in (*conditioning, *handed) if value in read and value not in timed]
        self._once = program.between(conditioning, self.fixed).compile()
        self._each = program.between(program.inputs[1:], self.by_step).compile()
        self.main = main._replace(inputs=[sample, *self.by_step, *self.fixed])

    def fixed_for(self, held: Sequence[Tensor], conditioning: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._once(*held, *conditioning)

    def columns_for(
        self, held: Sequence[Tensor], timesteps: Tensor, conditioning: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Returns each of `by_step`, [steps, ...]."""
        if not self.by_step:
            return []
        try:
            with warnings.catch_warnings(action="ignore"):  # about ops that vmap takes one by one
                return torch.vmap(lambda timestep: self._each(*held, timestep, *conditioning))(timesteps)
        except RuntimeError:  # vmap does not take every function
            rows = [self._each(*held, timestep, *conditioning) for timestep in timesteps]
            return [torch.stack(column) for column in zip(*rows, strict=True)]


class TimestepTable:
    """Columns of any shape and dtype in one buffer, so that one copy brings a step's row to where a graph reads it."""

    def __init__(self, columns: Sequence[Value], steps: int, device: torch.device) -> None:
        whole = torch.zeros((steps + 1, sum(map(_padded_bytes, columns))), dtype=torch.uint8, device=device)
        *self._rows, self._current = whole.unbind()
        self._columns, start = list[Tensor](), 0
        for value in columns:
            raw = whole[:, start : start + value.shape.numel() * value.dtype.itemsize]
            self._columns.append(raw.view(value.dtype).view(steps + 1, *value.shape))
            start += _padded_bytes(value)
        self.current = [column[-1] for column in self._columns]

    def fill(self, columns: Sequence[Tensor]) -> None:
        for own, column in zip(self._columns, columns, strict=True):
            own[:-1].copy_(column)

    def turn_to(self, step: int) -> None:
        self._current.copy_(self._rows[step])


def _padded_bytes(value: Value) -> int:
    return ceil_div(value.shape.numel() * value.dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
