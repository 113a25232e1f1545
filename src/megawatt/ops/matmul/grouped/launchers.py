"""The launchers of the grouped matmul."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megawatt.ops.matmul.gemm import Epilogue, Groups, Rows
from megawatt.ops.matmul.grouped.dispatch import is_column_major, k_grouped, m_grouped
from megawatt.ops.matmul.kernel.grouped import groups_of
from megawatt.runtime.autograd import Tensors


def grouped_matmul_forward(a: Tensor, b: Tensor, offsets: Tensor, options: Any) -> Tensors:
    groups = groups_of(offsets, len(a))
    return _product(options.engine, a, b, groups), *groups


def grouped_matmul_backward(
    dy: Tensor, a: Tensor, b: Tensor, ends: Tensor, order: Tensor, needs: Sequence[bool], options: Any
) -> Tensors:
    groups = Groups(ends, order)
    da = _product(options.engine, dy, b.mT, groups) if needs[0] else None
    return da, k_grouped(options.engine, Rows(a), Rows(dy), groups, is_column_major(b)) if needs[1] else None


def _product(engine: str, a: Tensor, b: Tensor, groups: Groups) -> Tensor:
    out = a.new_empty((len(a), b.shape[2]))
    m_grouped(engine, Rows(a), [(b, None)], groups, Epilogue("plain", [out]), zeroes_rest=True)
    return out
