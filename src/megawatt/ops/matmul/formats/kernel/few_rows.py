"""The GEMM of few rows by a quantised weight. It is bound by reading the weight, and by widening it."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.formats.kernel.decoding import block_of, from_e2m1, from_e4m3, load_scales
from megawatt.ops.matmul.formats.kernel.dequantize import flattened
from megawatt.ops.matmul.formats.weight import QuantizedWeight
from megawatt.ops.matmul.kernel.sums import column_sums_kernel
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import INTERPRETER, device_info, dot_precision
from megawatt.runtime.launch import launch
from megawatt.tiles.rows import as_rows

# Each lane holds the table's entry of its own number modulo 16, and a shuffle reads five bits of its index. ptxas
# loads the entry once. With `tl.load` in its place, Triton would pass the widened tile through shared memory.
_LOOK_UP = tl.constexpr("""{
    .reg .b32 lane, entry;
    .reg .b64 address;
    mov.u32 lane, %laneid;
    and.b32 lane, lane, 15;
    mad.wide.u32 address, lane, 4, $1;
    ld.global.nc.b32 entry, [address];
    shfl.sync.idx.b32 $0, entry, $2, 31, -1;
}""")


class _Tile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    programs_per_sm: int  # as many as the registers allow, so that some widen while others wait


# Chosen from the SASS, not from timings. Two warps get mma.sync on Hopper too, whose operands are read 16 bytes at a
# time.
_TILES = _Tile(16, 64, 2, 6), _Tile(32, 64, 4, 3), _Tile(64, 64, 4, 2)


@triton.jit
def _address_tile(ptr, never):
    """Returns a pointer as a [1, 1] tile. Triton widens in the MMA's layout only what is computed from loads alone."""
    return tl.load(ptr.to(tl.pointer_type(tl.int64)) + tl.zeros([1, 1], tl.int32), never, ptr.to(tl.int64))


@triton.jit
def _widened_nibbles(bits, table_ptr, table_address):
    """Returns the value of the lowest four bits."""
    if table_ptr is None:
        return from_e2m1(bits)
    elif table_address is None:
        return tl.load(table_ptr + (bits & 15)).to(tl.float32)
    else:
        return tl.inline_asm_elementwise(_LOOK_UP, "=f,l,r", [table_address, bits], tl.float32, is_pure=True, pack=1)


@triton.jit
def _rows_of_expert(ends_ptr, experts, slot, EXPERTS: tl.constexpr):
    """Returns the expert that is number `slot` among those with rows, its first row, and the row after its last."""
    each = tl.arange(0, EXPERTS)
    ends = tl.load(ends_ptr + each, each < experts, 0)
    starts = tl.load(ends_ptr + each - 1, (each > 0) & (each < experts), 0)
    is_own = (ends > starts) & (tl.cumsum((ends > starts).to(tl.int32), 0) == slot + 1)
    return tl.sum(tl.where(is_own, each, 0)), tl.sum(tl.where(is_own, starts, 0)), tl.sum(tl.where(is_own, ends, 0))


@triton.jit(do_not_specialize=["m"])
def quantized_gemm_kernel(
    y_ptr, x_ptr, bias_ptr, ends_ptr, sources_ptr,
    values_ptr, scales_ptr, zero_points_ptr, table_ptr, codes_ptr, scale_table_ptr, offset_ptr,
    stride_x, m, n, experts, steps,
    K: tl.constexpr, PER_BYTE: tl.constexpr, LOW_FIRST: tl.constexpr, BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr, EXPERTS: tl.constexpr, SHUFFLES: tl.constexpr, HAS_FP8: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_N outputs, `steps` tiles of K (split-K), and either BLOCK_M rows or all of one expert's.

    The weight stays packed as far as the registers. There it is widened, scaled in groups of GROUP elements, and
    rounded to x's dtype, as dequantising it would. A scale that serves a whole row is applied to the sums instead.
    Each split stores its sums into its own matrix of y [splits, m, n].
    """
    if ends_ptr is None:
        expert, first_row = 0, tl.program_id(1) * BLOCK_M
        end_row = tl.minimum(first_row + BLOCK_M, m)
    else:
        expert, first_row, end_row = _rows_of_expert(ends_ptr, experts, tl.program_id(1), EXPERTS)
    outs = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight_rows = (expert * n + tl.minimum(outs, n - 1)).to(tl.uint64)[:, None]
    first_step, split = tl.program_id(2) * steps, tl.program_id(2).to(tl.int64)
    end_step = tl.minimum(first_step + steps, tl.cdiv(K, BLOCK_K))
    table_address = _address_tile(table_ptr, m < 0) if SHUFFLES else None
    SCALES_ROWS: tl.constexpr = BLOCK % K == 0 and zero_points_ptr is None

    for start in range(first_row, end_row, BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        sources = tl.minimum(rows, end_row - 1)
        if sources_ptr is not None:
            sources = tl.load(sources_ptr + sources)
        x_ptrs = x_ptr + sources.to(tl.int64)[None, :] * stride_x
        acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        for step in range(first_step, end_step):
            cols = step * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
            x = tl.load(x_ptrs + cols, (cols < K) & (rows < end_row)[None, :], 0.0)  # [BLOCK_K, BLOCK_M]
            byte_cols = step * (BLOCK_K // PER_BYTE) + tl.arange(0, BLOCK_K // PER_BYTE)[None, :]
            values = tl.load(values_ptr + weight_rows * (K // PER_BYTE) + byte_cols, byte_cols < K // PER_BYTE, 0)
            if PER_BYTE == 2:
                low = _widened_nibbles(values.to(tl.int32), table_ptr, table_address)
                high = _widened_nibbles(values.to(tl.int32) >> 4, table_ptr, table_address)
                values = tl.reshape(tl.join(low, high) if LOW_FIRST else tl.join(high, low), (BLOCK_N, BLOCK_K))
            elif values_ptr.dtype.element_ty == tl.uint8:
                values = values.to(tl.float8e4nv, bitcast=True).to(tl.float16) if HAS_FP8 else from_e4m3(values)
            if not SCALES_ROWS:
                group_cols = step * BLOCK_K + GROUP * tl.arange(0, BLOCK_K // GROUP)[None, :]
                blocks = block_of(weight_rows, group_cols.to(tl.uint32), K, BLOCK, BLOCK_ROWS)
                scales = load_scales(scales_ptr, codes_ptr, scale_table_ptr, offset_ptr, blocks, group_cols < K)
                groups = tl.reshape(values.to(tl.float32), (BLOCK_N, BLOCK_K // GROUP, GROUP))
                if zero_points_ptr is not None:
                    groups -= tl.load(zero_points_ptr + blocks, group_cols < K, 0).to(tl.float32)[:, :, None]
                values = tl.reshape(groups * scales[:, :, None], (BLOCK_N, BLOCK_K))
            # [BLOCK_N, BLOCK_K] @ [BLOCK_K, BLOCK_M] -> [BLOCK_N, BLOCK_M]
            acc = tl.dot(values.to(x.dtype), x, acc, input_precision=PRECISION)
        if SCALES_ROWS:
            blocks = block_of(weight_rows, 0, K, BLOCK, BLOCK_ROWS)
            acc *= load_scales(scales_ptr, codes_ptr, scale_table_ptr, offset_ptr, blocks, (outs < n)[:, None])
        if bias_ptr is not None:
            acc += tl.load(bias_ptr + weight_rows, split == 0, 0.0).to(tl.float32)
        y_ptrs = y_ptr + (split * m + rows[None, :]) * n + outs[:, None]
        tl.store(y_ptrs, acc.to(y_ptr.dtype.element_ty), (rows < end_row)[None, :] & (outs < n)[:, None])


def quantized_gemm(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ends: Tensor | None = None, sources: Tensor | None = None
) -> Tensor:
    """Returns x [..., K] times the transposed weight, plus the bias, in x's dtype.

    With `ends` [E], the weight and the bias are those of E experts, and the result's rows up to each end are that
    expert's. `sources` then holds the row of x that each one reads.
    """
    weight, rows, device = flattened(weight), as_rows(x), device_info(x)
    form, experts = weight.format, 1 if ends is None else len(ends)
    leading = x.shape[:-1] if sources is None else sources.shape
    m, n, k = leading.numel(), form.rows // experts, form.cols
    block_m, block_n, warps, per_sm = next((tile for tile in _TILES if m <= tile.block_m * experts), _TILES[-1])
    block_n, block_k = (256, 256) if device == INTERPRETER else (block_n, 128 if x.itemsize == 2 else 32)
    grid = ceil_div(n, block_n), ceil_div(m, block_m) if ends is None else min(m, experts)
    # The partial sums are written and read again, which should not cost more than reading the weight.
    max_splits = k * weight.bits // (64 * min(m, block_m))
    splits = max(min(per_sm * device.sm_count // math.prod(grid), max_splits), 1)
    steps = max(ceil_div(ceil_div(k, block_k), splits), 1 if device == INTERPRETER else 4)
    splits = ceil_div(k, steps * block_k)
    shuffles = weight.table is not None and weight.table.dtype == torch.float32 and device.capability > 0
    y = x.new_empty((*leading, n))
    partials = y if splits == 1 else x.new_empty((splits, m * n), dtype=torch.float32)
    launch(
        quantized_gemm_kernel, (*grid, splits),
        partials, rows, None if bias is None else bias.contiguous(), ends, sources, *weight[1:],
        rows.stride(0), m, n, experts, steps,
        K=k, PER_BYTE=8 // weight.bits, LOW_FIRST=form.low_first or form.is_mxfp4,
        BLOCK=form.block, BLOCK_ROWS=form.block_rows,
        GROUP=math.gcd(block_k, form.block, k if form.block_rows == 1 else 0), EXPERTS=triton.next_power_of_2(experts),
        SHUFFLES=shuffles, HAS_FP8=device.capability >= 89, PRECISION=dot_precision(x.dtype),
        BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, num_warps=warps, num_stages=3,
    )  # fmt: skip
    if splits > 1:
        cols = 4096 if device == INTERPRETER else 256
        launch(column_sums_kernel, (ceil_div(m * n, cols), 1), y, partials, m * n, splits, m * n, ROWS=4, COLS=cols)
    return y


def linear(x: Tensor, bias: Tensor | None, *fields: Any) -> tuple[Tensor]:
    """Takes the fields of a QuantizedWeight one by one, as a launch plan needs."""
    return (quantized_gemm(x, QuantizedWeight(*fields), bias),)
