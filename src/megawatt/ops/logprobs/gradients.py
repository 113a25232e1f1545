"""The two ways from the gradient of a head's logits to those of its operands.

With a frozen head, a token's gradient of x is a vector that the forward can compute, times the token's upstream
gradient. So the forward saves that vector, and the backward only scales it.

Otherwise the backward computes the logits again. It knows each row's normaliser by then, so it takes all tokens and a
slice of the classes at a time. A slice of the weight's gradient is then written once, and needs no fp32 sum.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megawatt.ops.loss.chunks import CLASS_ALIGNMENT, padded_classes
from megawatt.ops.matmul.dispatch import run_gemm
from megawatt.ops.matmul.gemm import Epilogue, GemmTerm, empty_matrix
from megawatt.ops.matmul.kernel.align import aligned_either_way
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors

_TILE = 128  # chunks and slices are whole tiles of a GEMM


def even_step(total: int, limit: int) -> int:
    """Returns the size of each of the fewest equal parts of `total` that are within `limit`, or else of one tile."""
    tiles = max(ceil_div(total, _TILE), 1)
    return ceil_div(tiles, ceil_div(tiles, max(limit // _TILE, 1))) * _TILE


def fill_logits(engine: str, out: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes the logits into the start of `out`, and returns them."""
    logits = out[: len(hidden), : len(weight)]
    # Into a strided output cuBLAS may round before it adds the bias, and a backward's logits must be its forward's.
    if bias is not None and len(weight) % CLASS_ALIGNMENT == 0:
        logits = out.view(-1)[: logits.numel()].view(logits.shape)
    run_gemm(engine, [GemmTerm(hidden, weight.t(), bias)], Epilogue("plain", [logits]))
    return logits


def empty_slice(like: Tensor, classes: int, max_elements: int, dtype: torch.dtype) -> Tensor:
    """Allocates the logits of one slice of the classes, for all the rows of `like`."""
    step = even_step(classes, max_elements // max(len(like), 1))
    return like.new_empty((len(like), min(step, padded_classes(classes))), dtype=dtype)


def gradients_by_slices(
    engine: str,
    inputs: tuple[Tensor, Tensor, Tensor | None],
    hidden: Tensor,
    needs: Sequence[bool],
    step: int,
    logits_gradient: Callable[[slice, Tensor], Tensor],
) -> Tensors:
    """Returns the gradients of x, the weight and the bias, which are the `inputs`.

    `hidden` is x as rows, in the GEMMs' dtype. `logits_gradient(classes, weight)` gets at most `step` classes and their
    rows of the weight in that dtype.
    """
    x, weight, bias = inputs
    dx = empty_matrix(hidden, len(hidden), hidden.shape[1], torch.float32) if needs[0] else None
    dweight_dtype = weight.dtype if weight.dtype == hidden.dtype else torch.float32
    dweight = weight.new_empty(weight.shape, dtype=dweight_dtype) if needs[1] else None
    dbias = bias.new_empty(bias.shape) if bias is not None and needs[2] else None
    for classes in _slices(len(weight), step, engine):
        rows = aligned_either_way(weight[classes].to(hidden.dtype))
        grad = logits_gradient(classes, rows)
        if dx is not None:
            run_gemm(engine, [GemmTerm(grad, rows)], Epilogue("plain", [dx], accumulate=classes.start > 0))
        if dweight is not None:
            run_gemm(engine, [GemmTerm(grad.t(), hidden)], Epilogue("plain", [dweight[classes]]))
        if dbias is not None:
            dbias[classes] = grad.sum(0, dtype=torch.float32)
    return (
        None if dx is None else x.new_empty(x.shape).copy_(dx.view(x.shape)),
        None if dweight is None else dweight.to(weight.dtype),
        dbias,
    )


def _slices(classes: int, step: int, engine: str) -> list[slice]:
    """Splits the classes. cuBLAS is slow on an unaligned count, so it gets the last few as a slice of their own."""
    body = classes - classes % CLASS_ALIGNMENT if engine == "vendor" else classes
    slices = [slice(start, min(start + step, body)) for start in range(0, body, step)]
    return slices + [slice(body, classes)] * (body < classes)


def empty_gradients(inputs: Tensors, needs: Sequence[bool]) -> Tensors:
    """Allocates what `gradients_by_slices` returns, without the loop that would fix a symbolic size."""
    return tuple(
        x.new_empty(x.shape) if x is not None and needed else None for x, needed in zip(inputs, needs, strict=False)
    )
