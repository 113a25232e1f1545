"""Runs a grouped GEMM on the named engine, after handling empty problems and counting FLOPs."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType

from torch import Tensor

from megawatt.ops.matmul.gemm import Epilogue, GemmTerm, Groups, Rows
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.runtime.observer import count_gemm_flops

_ENGINES = {"triton": "kernel.grouped", "sm90": "sm90.grouped"}


def m_grouped(
    engine: str,
    a: Rows,
    layers: Sequence[tuple[Tensor, Tensor | None]],
    groups: Groups,
    epilogue: Epilogue,
    adapter: GemmTerm | None = None,
    zeroes_rest: bool = False,
) -> Tensor | None:
    """Fills the epilogue's outputs from each group's rows of `a` times its matrix [K, N] of each layer, plus its bias.

    An `adapter` adds its a [rows, rank] times its b [E, rank, N], where N spans all the layers. The rows past the last
    group stay uninitialised, unless `zeroes_rest`. Returns the epilogue's partial sums, if any.
    """
    if launches_skipped.value or not epilogue.outputs[0].numel():
        return None
    if not a.values.shape[1]:
        epilogue.outputs[0].zero_()
        return None
    terms = [GemmTerm(a.values, *layer) for layer in layers]
    _count_flops(groups, sum(term.b.shape[1:].numel() for term in (*terms, adapter) if term), a.values)
    partials: Tensor | None = _module_of(engine).run_m_grouped(terms, a.sources, adapter, groups, epilogue, zeroes_rest)
    return partials


def k_grouped(engine: str, a: Rows, b: Rows, groups: Groups, is_column_major: bool = False) -> Tensor:
    """Returns aᵀ b over each group's rows, as [E, M, N]. At most one of the two is gathered."""
    if is_column_major:
        return k_grouped(engine, b, a, groups).mT
    out = a.values.new_empty((len(groups.ends), a.values.shape[1], b.values.shape[1]))
    if not a.length:
        return out.zero_()
    if out.numel() and not launches_skipped.value:
        _count_flops(groups, out.shape[1:].numel(), out)
        _module_of(engine).run_k_grouped(a, b, groups, out)
    return out


def is_column_major(weight: Tensor) -> bool:
    """Returns whether a weight's gradient should be, so that autograd need not copy it into the weight's layout."""
    return weight.stride(-2) == 1 and weight.stride(-1) != 1


def _count_flops(groups: Groups, weights_per_row: int, like: Tensor) -> None:
    count_gemm_flops(lambda: 2.0 * int(groups.ends[-1]) * weights_per_row, like.dtype)


@functools.cache
def _module_of(engine: str) -> ModuleType:
    return importlib.import_module(f"megawatt.ops.matmul.{_ENGINES[engine]}")
