"""Runs a GEMM on the named engine, after handling empty problems and counting FLOPs."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType

from torch import Tensor

from megawatt.ops.matmul.gemm import FP8_BLOCK, Epilogue, GemmTerm, empty_scales
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.runtime.observer import count_gemm_flops

_ENGINES = {"triton": "kernel.tiled", "sm90": "sm90.launcher", "vendor": "vendor"}


def run_gemm(engine: str, terms: Sequence[GemmTerm], epilogue: Epilogue) -> Tensor | None:
    """Fills the epilogue's outputs. Returns the softmax partials of an `exp` epilogue, and otherwise None."""
    if launches_skipped.value:
        return None
    if epilogue.is_separate:
        if not all(_has_work(term) for term in terms):
            for term, output in zip(terms, epilogue.outputs, strict=True):
                run_gemm(engine, [term], epilogue._replace(outputs=[output]))
            return None
    elif epilogue.outputs[0].numel() == 0:
        return None
    elif not all(_has_work(term) for term in terms):
        terms = [term if _has_work(term) else _as_zeros(term) for term in terms]
    if epilogue.softmax is None or epilogue.softmax.only_if is None:
        count_gemm_flops(sum(2.0 * term.a.numel() * term.b.shape[-1] for term in terms), terms[0].a.dtype)
    partials: Tensor | None = engine_module(_ENGINES[engine]).run(terms, epilogue)
    return partials


def gemm_of(engine: str, a: Tensor, b: Tensor) -> Tensor:
    """Returns a @ b, in the dtype of b."""
    out = b.new_empty((*a.shape[:-1], b.shape[-1]))
    run_gemm(engine, [GemmTerm(a, b)], Epilogue("plain", [out]))
    return out


@functools.cache
def engine_module(name: str) -> ModuleType:
    return importlib.import_module(f"megawatt.ops.matmul.{name}")


def _has_work(term: GemmTerm) -> bool:
    return term.a.numel() > 0 and term.b.numel() > 0


def _as_zeros(term: GemmTerm) -> GemmTerm:
    """Returns an equivalent of a term with K = 0 that kernels can run: one whose operands are zeros."""
    (*batch, m, _), n = term.a.shape, term.b.shape[-1]
    a, b = term.a.new_zeros((*batch, m, 16)), term.b.new_zeros((*batch, n, 16)).mT
    if term.a_scales is None:
        return GemmTerm(a, b, term.bias)
    return GemmTerm(a, b, term.bias, empty_scales(a, m, 1, 1).zero_(), empty_scales(b, n, 1, FP8_BLOCK).zero_())
