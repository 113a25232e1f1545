"""The main loop of the portable GEMMs, for every layout and dtype.

An operand is (ptr, stride_batch, stride), followed in FP8 by (scales_ptr, stride_scales). B is addressed as [N, K].
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.gemm import FP8_BLOCK
from megawatt.ops.matmul.kernel.align import aligned
from megawatt.ops.matmul.kernel.epilogues import matrix_args

_GROUP_M = tl.constexpr(8)  # rows of tiles that run together, and so share B's tiles in L2
_FP8_BLOCK = tl.constexpr(FP8_BLOCK)


class OperandTileIndex(NamedTuple):
    """The rows of an [M, K] or [N, K] operand that a program reads."""

    batch: tl.tensor
    rows: tl.tensor  # [BLOCK_M] or [BLOCK_N]
    row_count: tl.tensor  # M or N


@triton.jit
def _load_operand(operand, index, k_start, k, TRANSPOSED: tl.constexpr, BLOCK_K: tl.constexpr, MASK_K: tl.constexpr):
    """Loads [rows, BLOCK_K] of a 16-byte aligned operand. Rounding the strides tells Triton of that alignment.

    A transposed operand's rows are read up to the next 16 bytes, since rows past the last reach no output.
    """
    ptr, stride_batch, stride = operand[:3]
    batch, rows, row_count = index
    VECTOR: tl.constexpr = 128 // ptr.dtype.element_ty.primitive_bitwidth
    ptr += tl.cast(batch, tl.int64) * stride_batch // VECTOR * VECTOR
    stride, ks = tl.cast(stride, tl.int64) // VECTOR * VECTOR, tl.arange(0, BLOCK_K)[None, :]
    if TRANSPOSED:
        ptrs = ptr + k_start * stride + (ks * stride + rows[:, None])
        mask = rows[:, None] < tl.cdiv(row_count, VECTOR) * VECTOR
    else:
        ptrs, mask = ptr + k_start + (rows[:, None] * stride + ks), rows[:, None] < row_count
    return tl.load(ptrs, mask & (ks < k - k_start) if MASK_K else mask, 0.0)


@triton.jit
def _mma_step(
    acc, a_tile, a, b, a_index, b_index, k_start, k,
    B_TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr, MASK_K: tl.constexpr,
):  # fmt: skip
    """Loads one tile of B, and returns `acc + a_tile @ b_tile`."""
    b_tile = _load_operand(b, b_index, k_start, k, B_TRANSPOSED, a_tile.shape[1], MASK_K).T
    # Each dot is [BLOCK_M, BLOCK_K] @ [BLOCK_K, BLOCK_N] -> [BLOCK_M, BLOCK_N].
    if len(a) > 3:  # FP8
        a_scales_ptr, stride_a_scales = a[3:]
        b_scales_ptr, stride_b_scales = b[3:]
        a_scales = tl.load(a_scales_ptr + tl.cast(k_start // _FP8_BLOCK, tl.int64) * stride_a_scales + a_index.rows)
        k_block = tl.cast(b_index.batch, tl.int64) * tl.cdiv(k, _FP8_BLOCK) + k_start // _FP8_BLOCK
        b_scales_ptr += k_block * stride_b_scales
        b_scale = tl.load(b_scales_ptr + tl.min(b_index.rows) // _FP8_BLOCK)
        return acc + tl.dot(a_tile, b_tile) * (a_scales * b_scale)[:, None]
    elif a_tile.dtype == tl.bfloat16 and b_tile.dtype == tl.float32:  # an fp32 adapter, as the sum of two bf16 parts
        high = b_tile.to(tl.bfloat16)
        return tl.dot(a_tile, high, tl.dot(a_tile, (b_tile - high.to(tl.float32)).to(tl.bfloat16), acc))
    else:
        return tl.dot(a_tile.to(b_tile.dtype), b_tile, acc, input_precision=PRECISION)


@triton.jit
def main_loop(
    accs, a, b, b_up, k, a_index, b_index, split, splits,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Accumulates one split's range of K for one term. `b_up` is a gate's second B, or an empty tuple.

    Only the last, partial step masks K, and the first split takes it.
    """
    acc, up_acc = accs
    steps = k // BLOCK_K
    split_steps = tl.cdiv(steps, splits)
    for step in range(split * split_steps, tl.minimum((split + 1) * split_steps, steps)):
        a_tile = _load_operand(a, a_index, step * BLOCK_K, k, A_TRANSPOSED, BLOCK_K, False)
        acc = _mma_step(acc, a_tile, a, b, a_index, b_index, step * BLOCK_K, k, B_TRANSPOSED, PRECISION, False)
        if len(b_up) > 0:
            up_acc = _mma_step(
                up_acc, a_tile, a, b_up, a_index, b_index, step * BLOCK_K, k, B_TRANSPOSED, PRECISION, False
            )
    if (steps * BLOCK_K < k) & (split == 0):
        a_last = _load_operand(a, a_index, steps * BLOCK_K, k, A_TRANSPOSED, BLOCK_K, True)
        acc = _mma_step(acc, a_last, a, b, a_index, b_index, steps * BLOCK_K, k, B_TRANSPOSED, PRECISION, True)
        if len(b_up) > 0:
            up_acc = _mma_step(
                up_acc, a_last, a, b_up, a_index, b_index, steps * BLOCK_K, k, B_TRANSPOSED, PRECISION, True
            )
    return acc, up_acc


@triton.jit
def prefetch_operand(operand, index, k, split, splits, BLOCK_K: tl.constexpr, LINES: tl.constexpr):
    """Asks L2 for the first 128-byte LINES of each row that a split reads, of a 16-bit operand with no batch."""
    ptr, _, stride = operand
    ks = split * tl.cdiv(k // BLOCK_K, splits) * BLOCK_K + 64 * tl.arange(0, LINES)[None, :]
    rows = tl.minimum(index.rows, index.row_count - 1).to(tl.int64)[:, None]
    addresses = (ptr + rows * stride + tl.minimum(ks, k - 1)).to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@triton.jit
def init_acc(biases, INDEX: tl.constexpr, cols, n, adds_bias, BLOCK_M: tl.constexpr):
    acc = tl.zeros([BLOCK_M, cols.shape[0]], tl.float32)
    if len(biases) > INDEX:
        acc += tl.load(biases[INDEX] + cols, (cols < n) & adds_bias, 0.0).to(tl.float32)[None, :]
    return acc


@triton.jit
def rasterise(tile_id, tiles_m, tiles_n):
    """Returns a tile's row and column. Tiles are numbered down each column of a band of _GROUP_M rows."""
    first_tile_m, id_in_band = tile_id // (_GROUP_M * tiles_n) * _GROUP_M, tile_id % (_GROUP_M * tiles_n)
    band_rows = tl.minimum(tiles_m - first_tile_m, _GROUP_M)
    return first_tile_m + id_in_band % band_rows, id_in_band // band_rows


def operand_args(x: Tensor, scales: Tensor | None) -> tuple[Tensor | int, ...]:
    return *matrix_args([aligned(x)])[0], *(() if scales is None else (scales, scales.stride(-2)))
