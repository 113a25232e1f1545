"""Quantises an epilogue's results to block-scaled FP8, row-major and transposed, in one pass."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.gemm import FP8_BLOCK, Epilogue
from megawatt.ops.matmul.kernel.epilogues import (
    OutputTileIndex,
    compute_epilogue,
    epilogue_args,
    load_fp32,
    matrix_args,
)
from megawatt.ops.matmul.operands import Fp8Layouts, Operand, OperandLayouts
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch
from megawatt.tiles.fp8 import fp8_scale, to_fp8

_BLOCK = tl.constexpr(FP8_BLOCK)


@triton.jit
def _store_fp8(x, operand, batch, rows, ks, row_count, k, K_AXIS: tl.constexpr):
    """Stores `x` into a [row_count, k] operand, if that is wanted. K lies along `K_AXIS` of `x`, and is contiguous.

    A fifth item in `operand` asks for one scale for each row, instead of one for the block.
    """
    if len(operand) > 0:
        values_ptr, stride_values, scales_ptr, stride_scales = operand[:4]
        amax = tl.max(tl.abs(x), K_AXIS, keep_dims=True)
        values_ptr += batch * row_count * stride_values
        scales_ptr += (batch * tl.cdiv(k, _BLOCK) + tl.min(ks) // _BLOCK) * stride_scales
        if len(operand) > 4:
            scale = fp8_scale(amax)
            tl.store(scales_ptr + rows, scale)
        else:
            scale = fp8_scale(tl.max(amax))
            tl.store(scales_ptr + tl.min(rows) // _BLOCK, scale)
        mask = (rows < row_count) & (ks < tl.cdiv(k, 16) * 16)
        tl.store(values_ptr + rows.to(tl.int64) * stride_values + ks, to_fp8(x, scale), mask)


@triton.jit(do_not_specialize=["height"])
def fp8_quantize_kernel(
    first_ptr, sources, targets, inputs, dropout, height, width, KIND: tl.constexpr, ACTIVATION: tl.constexpr
):
    """A program owns one 128 x 128 block. It applies the epilogue in registers, and stores each result in FP8.

    Scales cover 1 x 128 or 128 x 128 elements, as in DeepSeek-V3's block scaling. There is one of `targets` for each
    result, and a layout that is not wanted is an empty tuple.
    """
    col_blocks = tl.cdiv(width, _BLOCK)
    blocks = tl.cdiv(height, _BLOCK) * col_blocks
    batch, block = tl.cast(tl.program_id(0) // blocks, tl.int64), tl.program_id(0) % blocks
    rows = block // col_blocks * _BLOCK + tl.arange(0, _BLOCK)[:, None]
    cols = block % col_blocks * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    tile = OutputTileIndex(batch, rows, cols, (rows < height) & (cols < width))
    accs = (load_fp32(sources[0], tile), load_fp32(sources[-1], tile))
    results = compute_epilogue(accs, inputs, dropout, tile, KIND, ACTIVATION, False)
    for index in tl.static_range(len(targets)):
        row_major, transposed, col_sums = targets[index]
        _store_fp8(results[index], row_major, batch, rows, cols, height, width, 1)
        _store_fp8(results[index], transposed, batch, cols, rows, width, height, 0)
        if len(col_sums) > 0:
            (col_sums_ptr,) = col_sums
            ptrs = col_sums_ptr + tl.cast(block // col_blocks, tl.int64) * width + cols
            tl.store(ptrs, tl.sum(results[index], 0, keep_dims=True), cols < width)


def quantize(sources: Sequence[Tensor], epilogue: Epilogue, wants: Sequence[Fp8Layouts]) -> list[OperandLayouts]:
    """Applies the epilogue to the row-major `sources`, and returns its first results in the wanted FP8 layouts.

    Under the plain epilogue the source may be a batch of matrices.
    """
    first, (tensors, constants) = sources[0], epilogue_args(epilogue)
    height, width = first.shape[-2:]

    def target(x: Operand | None, rows_per_scale: int) -> tuple[Tensor | int, ...]:
        return () if x is None else (*x.as_arguments(), *[0] * (rows_per_scale == 1))

    results = [want.empty_in_fp8(first) for want in wants]
    targets = tuple(
        (target(x.row_major, want.row_major), target(x.transposed, want.transposed), (x.col_sums,) * want.col_sums)
        for x, want in zip(results, wants, strict=True)
    )
    launch(
        fp8_quantize_kernel, (first.shape[:-2].numel() * ceil_div(height, FP8_BLOCK) * ceil_div(width, FP8_BLOCK),),
        first, matrix_args(sources), targets, *tensors, height, width,
        **constants, num_warps=4 if epilogue.kind == "plain" else 8,  # measured on an H200
    )  # fmt: skip
    return results
