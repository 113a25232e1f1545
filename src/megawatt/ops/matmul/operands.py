"""The layouts in which a linear layer's three GEMMs read a matrix, in its own dtype or in FP8.

Both operands are given as [rows, K]. So x wᵀ reads x and w row-major, dy w reads dy row-major and w transposed, and
dyᵀ x reads dy and x transposed.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.ops.matmul.gemm import FP8_BLOCK, GemmTerm, empty_matrix, empty_scales
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.notes import TensorNotes


class Operand(NamedTuple):
    values: Tensor  # [rows, k]
    scales: Tensor | None = None

    @classmethod
    def empty_in_fp8(cls, like: Tensor, rows: int, k: int, rows_per_scale: int, batch: Sequence[int] = ()) -> "Operand":
        values = empty_matrix(like, math.prod(batch) * rows, k, torch.float8_e4m3fn)
        scales = empty_scales(like, rows, k, rows_per_scale, batch)
        return cls(values.unflatten(0, (*batch, rows)) if batch else values, scales)

    def as_arguments(self) -> tuple[Tensor, int, Tensor, int]:
        assert self.scales is not None
        return self.values, self.values.stride(-2), self.scales, self.scales.stride(-2)


class OperandLayouts(NamedTuple):
    row_major: Operand | None = None
    transposed: Operand | None = None
    col_sums: Tensor | None = None  # a matrix whose columns have the same sums, for the bias's gradient


class Fp8Layouts(NamedTuple):
    """The layouts to produce, each given as the number of rows that share an FP8 scale.

    That is 1 for a GEMM's A operand, FP8_BLOCK for its B operand, and 0 for a layout that is not wanted.
    """

    row_major: int = 0
    transposed: int = 0
    col_sums: bool = False

    @classmethod
    def of_input(cls, *, forward: bool = False, backward: bool = False) -> "Fp8Layouts":
        return cls(int(forward), FP8_BLOCK * backward)

    @classmethod
    def of_gradient(cls, dx: bool, dweight: bool, dbias: bool) -> "Fp8Layouts":
        return cls(int(dx), int(dweight), dbias)

    def empty_in_fp8(self, like: Tensor) -> OperandLayouts:
        *batch, height, width = like.shape
        return OperandLayouts(
            Operand.empty_in_fp8(like, height, width, self.row_major, batch) if self.row_major else None,
            Operand.empty_in_fp8(like, width, height, self.transposed, batch) if self.transposed else None,
            like.new_empty((ceil_div(height, FP8_BLOCK), width), dtype=torch.float32) if self.col_sums else None,
        )


# The row-major FP8 copy of a tensor, if the kernel that produced the tensor wrote one too.
quantized = TensorNotes[Operand]()

WEIGHT_FORWARD, WEIGHT_BACKWARD = Fp8Layouts(row_major=FP8_BLOCK), Fp8Layouts(transposed=FP8_BLOCK)


def term_of(a: Any, b: Any, bias: Tensor | None = None) -> GemmTerm:
    """Returns the term `a @ bᵀ + bias` of two `Operand`s, whose layouts must have been requested."""
    return GemmTerm(a.values, b.values.mT, bias, a.scales, b.scales)
