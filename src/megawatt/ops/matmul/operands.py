"""A matrix in the forms that a layer's three products take, in its own dtype or in FP8.

x wᵀ takes x and w straight. dy w takes dy straight and w turned. dyᵀ x takes dy and x turned.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.ops.matmul.gemm import FP8_BLOCK, GemmTerm, empty_matrix, empty_scales
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.notes import TensorNotes


class Operand(NamedTuple):
    values: Tensor  # [rows, depth]
    scales: Tensor | None = None

    @classmethod
    def empty_in_fp8(cls, like: Tensor, rows: int, depth: int, sharing: int) -> "Operand":
        return cls(empty_matrix(like, rows, depth, torch.float8_e4m3fn), empty_scales(like, rows, depth, sharing))

    def as_arguments(self) -> tuple[Any, ...]:
        assert self.scales is not None
        return self.values, self.values.stride(0), self.scales, self.scales.stride(0)


class Forms(NamedTuple):
    straight: Operand | None = None
    turned: Operand | None = None
    sums: Tensor | None = None  # a matrix with the same sum in each column


class Fp8Layouts(NamedTuple):
    """For each form, the rows that share an FP8 scale: 1 on the left of a product, a block on its right, or 0 if the
    form is not wanted.
    """

    straight: int = 0
    turned: int = 0
    sums: bool = False

    @classmethod
    def of_input(cls, *, forward: bool = False, backward: bool = False) -> "Fp8Layouts":
        return cls(int(forward), FP8_BLOCK * backward)

    @classmethod
    def of_gradient(cls, dx: bool, dweight: bool, dbias: bool) -> "Fp8Layouts":
        return cls(int(dx), int(dweight), dbias)

    def empty_in_fp8(self, like: Tensor) -> Forms:
        height, width = like.shape
        return Forms(
            Operand.empty_in_fp8(like, height, width, self.straight) if self.straight else None,
            Operand.empty_in_fp8(like, width, height, self.turned) if self.turned else None,
            like.new_empty((ceil_div(height, FP8_BLOCK), width), dtype=torch.float32) if self.sums else None,
        )


# The straight FP8 form of a tensor, where the kernel that made the tensor has made that too.
quantized = TensorNotes[Operand]()

WEIGHT_FORWARD, WEIGHT_BACKWARD = Fp8Layouts(straight=FP8_BLOCK), Fp8Layouts(turned=FP8_BLOCK)


def term_of(left: Any, right: Any, bias: Tensor | None = None) -> GemmTerm:
    """Of two operands, which must have been wanted."""
    return GemmTerm(left.values, right.values.mT, bias, left.scales, right.scales)
