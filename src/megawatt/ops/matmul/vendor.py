"""Products by cuBLAS, with the epilogue as a kernel after them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megawatt.ops.matmul.gemm import Epilogue, GemmTerm
from megawatt.ops.matmul.kernel.epilogues import finish_apart


def run(terms: Sequence[GemmTerm], epilogue: Epilogue) -> None:
    kind, outputs = epilogue.kind, epilogue.outputs
    # The sums go where the epilogue would have put them, or else where it can overwrite them.
    if kind == "gate" or epilogue.is_apart:
        sums = outputs[-len(terms) :] if len(outputs) > 1 else [outputs[0], torch.empty_like(outputs[0])]
        for term, out in zip(terms, sums, strict=True):
            _multiply(term, out, epilogue.accumulate)
    else:
        sums = outputs[-1:]
        for index, term in enumerate(terms):
            _multiply(term, sums[0], epilogue.accumulate or index > 0)
    if kind != "plain":
        finish_apart(sums, epilogue._replace(outputs=outputs[:1]) if kind in ("activate", "gate") else epilogue)


def _multiply(term: GemmTerm, out: Tensor, add: bool) -> None:
    """Autocast leaves a product with `out` alone, and may be on during a backward whose forward had it off."""
    a, b, bias = term[:3]
    start, beta = (out, int(add)) if bias is None else (bias, 1)
    if out.dtype != a.dtype and out.is_cuda:
        torch.addmm(start, a, b, out_dtype=out.dtype, beta=beta, out=out)
    else:
        torch.addmm(start, a.to(out.dtype), b.to(out.dtype), beta=beta, out=out)
