"""The cuBLAS engine, which runs the epilogue as a separate kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megawatt.ops.matmul.gemm import Epilogue, GemmTerm
from megawatt.ops.matmul.kernel.epilogues import run_epilogue


def run(terms: Sequence[GemmTerm], epilogue: Epilogue) -> None:
    kind, outputs = epilogue.kind, epilogue.outputs
    # cuBLAS writes into the epilogue's own outputs, which the epilogue then keeps or overwrites.
    if kind == "gate" or epilogue.is_separate:
        results = outputs[-len(terms) :] if len(outputs) > 1 else [outputs[0], torch.empty_like(outputs[0])]
        for term, out in zip(terms, results, strict=True):
            _addmm(term, out, epilogue.accumulate)
    else:
        results = outputs[-1:]
        for index, term in enumerate(terms):
            _addmm(term, results[0], epilogue.accumulate or index > 0)
    if kind != "plain":
        run_epilogue(results, epilogue._replace(outputs=outputs[:1]) if kind in ("activate", "gate") else epilogue)


def _addmm(term: GemmTerm, out: Tensor, accumulate: bool) -> None:
    """Computes one term with `out=`, which autocast ignores: it may be on in a backward whose forward had it off."""
    a, b, bias = term.a, term.b, term.bias
    addend, beta = (out, int(accumulate)) if bias is None else (bias, 1)
    if out.dtype != a.dtype and out.is_cuda:
        torch.addmm(addend, a, b, out_dtype=out.dtype, beta=beta, out=out)
    else:
        torch.addmm(addend, a.to(out.dtype), b.to(out.dtype), beta=beta, out=out)
