"""The launchers of the grouped matmul."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megawatt.ops.matmul.gemm import Epilogue, GemmTerm, Rows, is_column_major
from megawatt.ops.matmul.grouped.dispatch import k_grouped, m_grouped
from megawatt.ops.matmul.kernel.groups import checked_ends
from megawatt.runtime.autograd import Tensors


def grouped_matmul_forward(a: Tensor, b: Tensor, offsets: Tensor, options: Any) -> Tensors:
    ends = checked_ends(offsets, len(a))
    return _product(options.engine, a, b, ends), ends


def grouped_matmul_backward(
    dy: Tensor, a: Tensor, b: Tensor, ends: Tensor, needs: Sequence[bool], options: Any
) -> Tensors:
    da = _product(options.engine, dy, b.mT, ends) if needs[0] else None
    return da, k_grouped(options.engine, Rows(a), Rows(dy), ends, is_column_major(b)) if needs[1] else None


def _product(engine: str, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    out = a.new_empty((len(a), b.shape[2]))
    m_grouped(engine, [GemmTerm(a, b)], ends, Epilogue("plain", [out]), zeroes_rest=True)
    return out
