"""From a tile in registers to FP8, in both of the layouts that products need, after any epilogue."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.gemm import FP8_BLOCK, Epilogue
from megawatt.ops.matmul.kernel.epilogues import arguments, matrices, read, results_of
from megawatt.ops.matmul.operands import Forms, Fp8Layouts, Operand
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch
from megawatt.tiles.fp8 import scale_for, to_fp8

_BLOCK = tl.constexpr(FP8_BLOCK)


@triton.jit
def _store(tile, target, rows, cols, size, ALONG: tl.constexpr):
    """`target` is (values, stride, scales, stride), and then a 0 if each row has scales of its own.

    The depth of the product lies ALONG this axis of the tile, and is stored along memory.
    """
    if len(target) > 0:
        outer, depth = (rows, cols) if ALONG == 1 else (cols, rows)
        largest = tl.max(tl.abs(tile), ALONG, keep_dims=True)
        scales_ptr = target[2] + tl.min(depth).to(tl.int64) // _BLOCK * target[3]
        if len(target) > 4:
            scale = scale_for(largest)
            tl.store(scales_ptr + outer, scale)
        else:
            scale = scale_for(tl.max(largest))
            tl.store(scales_ptr + tl.min(outer) // _BLOCK, scale)
        mask = (outer < size[1 - ALONG]) & (depth < tl.cdiv(size[ALONG], 16) * 16)
        tl.store(target[0] + outer.to(tl.int64) * target[1] + depth, to_fp8(tile, scale), mask)


@triton.jit(do_not_specialize=["height"])
def fp8_quantize_kernel(
    first_ptr, sources, targets, inputs, dropout, height, width, KIND: tl.constexpr, ACTIVATION: tl.constexpr
):
    """A program owns one block. Each of `targets` is (straight, turned, sums) for one result of the epilogue."""
    block, across = tl.program_id(0), tl.cdiv(width, _BLOCK)
    rows = block // across * _BLOCK + tl.arange(0, _BLOCK)[:, None]
    cols = block % across * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    place = (0, rows, cols, (rows < height) & (cols < width))
    sums = (read(sources[0], place), read(sources[-1], place))
    results = results_of(sums, inputs, dropout, place, KIND, ACTIVATION, False)
    for index in tl.static_range(len(targets)):
        _store(results[index], targets[index][0], rows, cols, (height, width), 1)
        _store(results[index], targets[index][1], rows, cols, (height, width), 0)
        if len(targets[index][2]) > 0:
            ptrs = targets[index][2][0] + tl.cast(block // across, tl.int64) * width + cols
            tl.store(ptrs, tl.sum(results[index], 0, keep_dims=True), cols < width)


def quantize(sources: Sequence[Tensor], epilogue: Epilogue, wants: Sequence[Fp8Layouts]) -> list[Forms]:
    """The forms of an epilogue's first results. Its sums are `sources`, whose rows run along memory."""
    first, (tensors, constants) = sources[0], arguments(epilogue)
    height, width = first.shape

    def target(x: Operand | None, sharing: int) -> tuple[Any, ...]:
        return () if x is None else (*x.as_arguments(), *[0] * (sharing == 1))

    forms = [want.empty_in_fp8(first) for want in wants]
    targets = tuple(
        (target(form.straight, want.straight), target(form.turned, want.turned), (form.sums,) * want.sums)
        for form, want in zip(forms, wants, strict=True)
    )
    launch(
        fp8_quantize_kernel, (ceil_div(height, FP8_BLOCK) * ceil_div(width, FP8_BLOCK),),
        first, matrices(sources), targets, *tensors, height, width,
        **constants, num_warps=4 if epilogue.kind == "plain" else 8,  # measured on an H200
    )  # fmt: skip
    return forms
