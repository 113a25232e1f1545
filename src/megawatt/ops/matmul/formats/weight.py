"""A quantised weight, as an operand of a matmul."""

from typing import NamedTuple

import torch
from torch import Tensor

NESTED_BLOCK = 256  # quantised scales that share one scale

_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_TABLES = {
    # The quantiles of a normal distribution, from QLoRA (Dettmers et al., 2023).
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": (*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES)),
    "int4": tuple(range(-8, 8)),
    "e2m1": (*_E2M1_MAGNITUDES, *(-magnitude for magnitude in _E2M1_MAGNITUDES)),
}  # fmt: skip


class WeightFormat(NamedTuple):
    rows: int
    cols: int
    block: int  # consecutive elements, in row-major order, that share a scale
    dtype: torch.dtype  # in which the GEMM takes the weight
    is_mxfp4: bool = False
    low_first: bool = False  # whether a byte's first index into the table is in its low bits
    block_rows: int = 1  # with more, a scale serves that many rows of `block` columns, and edge blocks may be partial


class QuantizedWeight(NamedTuple):
    """A weight [rows, cols] whose elements are (value - zero point) * scale.

    With a `table`, each byte of `values` holds two indices into it, whatever the tensor's dtype, and `block` is a
    multiple of 8. Without, `values` are int8 or e4m3. With `scale_codes` the scales are nested: a block's scale is
    `scale_table[its code] * the scale of its NESTED_BLOCK codes + scale_offset`.

    In MXFP4 a byte holds two e2m1 values, the first in the low bits, and a scale is a byte: its exponent plus 127.
    """

    format: WeightFormat
    values: Tensor
    scales: Tensor
    zero_points: Tensor | None = None
    table: Tensor | None = None
    scale_codes: Tensor | None = None
    scale_table: Tensor | None = None
    scale_offset: Tensor | None = None

    @property
    def bits(self) -> int:
        return 8 if self.table is None and not self.format.is_mxfp4 else 4


class InputQuantization(NamedTuple):
    """A layer rounds its input to e4m3 before it multiplies: x becomes `e4m3(x / scale) * scale`.

    Each step is rounded to x's dtype, the cast saturates, and no gradient passes. Unless it is static, a scale is the
    largest magnitude in its group over 448, or the dtype's epsilon if that is 0.
    """

    group: int | None = None  # consecutive elements of a token that share a scale; None for all of them
    static_scale: Tensor | None = None  # one number, for every token


def table_of(name: str, device: torch.device) -> Tensor:
    """Returns the 16 values of "nf4", "fp4", "int4" or "e2m1"."""
    return torch.tensor(_TABLES[name], dtype=torch.float32, device=device)


def flat(x: Tensor) -> Tensor:
    return x.contiguous().view(-1)
