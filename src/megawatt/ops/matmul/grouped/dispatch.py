"""Runs a grouped GEMM on the named engine, after handling empty problems and counting FLOPs.

The groups are consecutive ranges of rows, given by their `ends`, int32 [E]. Rows past the last belong to none.
"""

from collections.abc import Sequence

from torch import Tensor

from megawatt.ops.matmul.dispatch import engine_module
from megawatt.ops.matmul.gemm import Epilogue, GemmTerm, Rows
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.runtime.observer import count_gemm_flops, count_grouped_reads

_ENGINES = {"triton": "kernel.grouped", "sm90": "sm90.grouped"}


def m_grouped(
    engine: str,
    terms: Sequence[GemmTerm],
    ends: Tensor,
    epilogue: Epilogue,
    sources: Tensor | None = None,
    adapter: GemmTerm | None = None,
    zeroes_rest: bool = False,
) -> Tensor | None:
    """Fills the epilogue's outputs from each group's rows of the terms' A, times its own B of [E, K, N], plus its bias.

    The rows of A are gathered by `sources`, if given. An `adapter` adds its a [rows, rank] times its b [E, rank, N],
    where N spans all the terms. The rows past the last group stay uninitialised, unless `zeroes_rest`. Returns the
    epilogue's partial sums, if any.
    """
    if launches_skipped.value or not epilogue.outputs[0].numel():
        return None
    if not terms[0].a.shape[1]:
        epilogue.outputs[0].zero_()
        return None
    read = [term for term in (*terms, adapter) if term]
    count_grouped_reads([x for term in read for x in (term.b, term.bias)], ends)
    _count_flops(ends, sum(term.b.shape[1:].numel() for term in read), terms[0].a)
    run = engine_module(_ENGINES[engine]).run_m_grouped
    partials: Tensor | None = run(terms, sources, adapter, ends, epilogue, zeroes_rest)
    return partials


def k_grouped(engine: str, a: Rows, b: Rows, ends: Tensor, is_column_major: bool = False) -> Tensor:
    """Returns aᵀ b over each group's rows, as [E, M, N]. At most one of the two is gathered."""
    if is_column_major:
        return k_grouped(engine, b, a, ends).mT
    out = a.values.new_empty((len(ends), a.values.shape[1], b.values.shape[1]))
    if not a.length:
        return out.zero_()
    if out.numel() and not launches_skipped.value:
        _count_flops(ends, out.shape[1:].numel(), out)
        engine_module(_ENGINES[engine]).run_k_grouped(a, b, ends, out)
    return out


def _count_flops(ends: Tensor, weights_per_row: int, like: Tensor) -> None:
    count_gemm_flops(lambda: 2.0 * int(ends[-1]) * weights_per_row, like.dtype)
