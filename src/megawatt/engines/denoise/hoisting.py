"""Loop-invariant code motion: splits a denoiser into work per call, for all timesteps at once, and per step."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.ir import Program, Value

_MAX_TABLE_BYTES = 256 << 20
_ALIGNMENT = 128


class HoistedProgram:
    """A program whose inputs are the sample, the timestep and the conditioning, split in three.

    `main` takes the sample, then the `per_step` values, which do not depend on the sample, then the `invariant` ones.
    """

    def __init__(self, program: Program, steps: int) -> None:
        sample, timestep, *conditioning = program.inputs
        on_timestep = program.downstream([timestep])
        for sources in ([sample], [sample, timestep]):
            boundary = program.live_into(program.downstream(sources))
            self.per_step = [value for value in boundary if value in on_timestep]
            if steps * sum(map(_padded_bytes, self.per_step)) <= _MAX_TABLE_BYTES:
                break
        main = program.between([*program.inputs, *boundary], program.outputs)
        read = {*main.outputs, *(value for node in main.nodes for value in node.reads)}
        self.per_step += [timestep] * (timestep in read)
        self.invariant = [value for value in (*conditioning, *boundary) if value in read and value not in on_timestep]
        self._invariant = program.between(conditioning, self.invariant).compile()
        self._per_step = program.between(program.inputs[1:], self.per_step).compile()
        self.main = main._replace(inputs=[sample, *self.per_step, *self.invariant])

    def compute_invariant(self, held: Sequence[Tensor], conditioning: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._invariant(*held, *conditioning)

    def compute_per_step(
        self, held: Sequence[Tensor], timesteps: Tensor, conditioning: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Returns each of the `per_step` values for all timesteps, [steps, ...]."""
        if not self.per_step:
            return []
        try:
            with warnings.catch_warnings(action="ignore"):  # about ops with no batching rule
                return torch.vmap(lambda timestep: self._per_step(*held, timestep, *conditioning))(timesteps)
        except RuntimeError:  # vmap does not take every function
            rows = [self._per_step(*held, timestep, *conditioning) for timestep in timesteps]
            return [torch.stack(column) for column in zip(*rows, strict=True)]


class TimestepTable:
    """Columns of any shape and dtype in one buffer, so that one copy brings a step's row to where a graph reads it."""

    def __init__(self, columns: Sequence[Value], steps: int, device: torch.device) -> None:
        buffer = torch.zeros((steps + 1, sum(map(_padded_bytes, columns))), dtype=torch.uint8, device=device)
        *self._rows, self._current = buffer.unbind()
        self._columns, start = list[Tensor](), 0
        for value in columns:
            raw = buffer[:, start : start + value.shape.numel() * value.dtype.itemsize]
            self._columns.append(raw.view(value.dtype).view(steps + 1, *value.shape))
            start += _padded_bytes(value)
        self.current = [column[-1] for column in self._columns]

    def fill(self, columns: Sequence[Tensor]) -> None:
        for dst, column in zip(self._columns, columns, strict=True):
            dst[:-1].copy_(column)

    def select_step(self, step: int) -> None:
        self._current.copy_(self._rows[step])


def _padded_bytes(value: Value) -> int:
    return ceil_div(value.shape.numel() * value.dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
