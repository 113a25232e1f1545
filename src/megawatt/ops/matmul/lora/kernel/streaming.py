"""Layers with LoRA adapters on the few rows of a decode step, as one launch for all that share an input.

Such a step waits for its launches and its weights. So each program computes dropout(x) downᵀ for itself, from the tiles
of x that it reads anyway.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.configs import DRAM_RATE, L2_RATE, REDUCTION_MICROSECONDS, SM_RATE
from megawatt.ops.matmul.gemm import empty_matrix
from megawatt.ops.matmul.kernel.epilogues import run_epilogue
from megawatt.ops.matmul.kernel.main_loop import OperandTileIndex, prefetch_operand
from megawatt.ops.matmul.layers import output_epilogue
from megawatt.ops.matmul.lora.kernel.thin import DTYPES, choose, dropped, find_columns, mixed_dot
from megawatt.ops.matmul.lora.options import AdapterOptions
from megawatt.ops.matmul.lora.reference import AdaptedLayer
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import INTERPRETER, device_info, exact_dot_precision
from megawatt.runtime.launch import launch
from megawatt.runtime.observer import count_gemm_flops
from megawatt.tiles.pdl import pdl_options, pdl_wait
from megawatt.tiles.rows import as_rows

MAX_ROWS, MAX_RANK = 64, 32  # beyond which the repeated work costs more than the launches that it saves
_PIPELINE_BYTES, _PREFETCHED_BYTES = 192 << 10, 64 << 10


class AdapterTiles(NamedTuple):
    rows: int
    cols: int
    splits: int  # of K, among programs
    warps: int = 8
    depth: int = 32  # of one warp's step along K


@triton.jit
def _sum_of_warps(acc):
    """Sums over a first axis of 4 or 8. Splitting gathers it in registers, where `tl.sum` shuffles each element."""
    WARPS: tl.constexpr = acc.shape[0]
    acc = acc.permute(1, 2, 0)
    if WARPS == 8:
        even, odd = acc.reshape(acc.shape[0], acc.shape[1], 2, 2, 2).split()
        acc = even + odd
    even, odd = acc.reshape(acc.shape[0], acc.shape[1], 2, 2).split()
    even, odd = (even + odd).split()
    return even + odd


@triton.jit(do_not_specialize=["count", "first_mask"])
def lora_streaming_kernel(
    x_ptr, seed_ptr, residual_ptr, jobs, biases, widths, stride_x, stride_residual, count, k, split_k, rank,
    scale, rate, first_mask,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, RANKS: tl.constexpr,
    WARPS: tl.constexpr, DEPTH: tl.constexpr, USE_PDL: tl.constexpr, PREFETCH_LINES: tl.constexpr,
):  # fmt: skip
    """A program owns [ROWS, COLS] of one layer's output, over one split of K. A job is (weight, down, up, output, its
    row stride, its width), and the splits of an output lie one below the other.

    The warps divide each step along K, as the batch of a dot. So no two hash the same elements of x, and each has
    many independent MMAs in flight.
    """
    layer, cols = find_columns(widths, COLS)
    weight_ptr, down_ptr, up_ptr, out_ptr, stride_out, n = choose(jobs, layer)
    cols, rows = cols.reshape(COLS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    split, ranks = tl.program_id(2), tl.arange(0, RANKS)
    if USE_PDL:
        index = OperandTileIndex(0, cols, n)
        prefetch_operand((weight_ptr + split * split_k, 0, k), index, k - split * split_k, 0, 1, 1, PREFETCH_LINES)
    pdl_wait(USE_PDL)
    up = tl.load(up_ptr + cols[None, :] * rank + ranks[:, None], (cols[None, :] < n) & (ranks[:, None] < rank), 0.0)
    if seed_ptr is not None:
        seed = tl.load(seed_ptr)

    offsets = tl.arange(0, WARPS)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]  # [WARPS, DEPTH]
    x_ptr += tl.minimum(rows, count - 1).to(tl.int64)[None, :, None] * stride_x
    weight_ptr += tl.minimum(cols, n - 1).to(tl.int64)[None, None, :] * k
    down_ptr += tl.minimum(ranks, rank - 1)[None, None, :] * k  # whose repeats meet the zeros in `up`
    acc, low_rank = tl.zeros([WARPS, ROWS, COLS], tl.float32), tl.zeros([WARPS, ROWS, RANKS], tl.float32)
    for start in range(split * split_k, tl.minimum((split + 1) * split_k, k), WARPS * DEPTH):
        ks = tl.multiple_of(start, 16) + offsets
        x = tl.load(x_ptr + ks[:, None, :], ks[:, None, :] < k, 0.0)  # [WARPS, ROWS, DEPTH]
        weight = tl.load(weight_ptr + ks[:, :, None], ks[:, :, None] < k, 0.0)  # [WARPS, DEPTH, COLS]
        down = tl.load(down_ptr + ks[:, :, None], ks[:, :, None] < k, 0.0)  # [WARPS, DEPTH, RANKS]
        acc = tl.dot(x, weight, acc)
        if seed_ptr is not None:
            x = dropped(x, seed, first_mask + layer, rows[None, :, None], ks[:, None, :], rate)
        low_rank = mixed_dot(x, down.to(DTYPE), low_rank, PRECISION)

    dtype: tl.constexpr = x_ptr.dtype.element_ty
    inner = (_sum_of_warps(low_rank) * tl.cast(scale, tl.float32)).to(dtype)
    y = tl.dot(inner, up.to(dtype), _sum_of_warps(acc))  # [ROWS, RANKS] @ [RANKS, COLS]
    rows, cols = rows.to(tl.int64)[:, None], cols[None, :]
    mask = (rows < count) & (cols < n)
    if len(biases) > 0:
        y += tl.load(choose(biases, layer)[0] + cols, (cols < n) & (split == 0), 0.0).to(tl.float32)
    if residual_ptr is not None:
        y += tl.load(residual_ptr + rows * stride_residual + cols, mask).to(tl.float32)
    tl.store(out_ptr + (split * count + rows) * stride_out + cols, y.to(out_ptr.dtype.element_ty), mask)


def takes(x: Tensor, layers: Sequence[AdaptedLayer], options: AdapterOptions) -> bool:
    """Returns whether a call that needs no gradient is one for this kernel, which is tuned for Hopper."""
    device, k = device_info(x), x.shape[-1]
    fits = x.numel() > 0 and x.numel() <= MAX_ROWS * k and k % 16 == 0 and len(layers[0].down) <= MAX_RANK
    are_dense = all(x.is_contiguous() and x.numel() for layer in layers for x in layer if x is not None)
    is_narrow = x.itemsize == 2 and not options.fp8 and (x.dtype == torch.bfloat16 or options.dtype == x.dtype)
    has_like_biases = len({layer.bias is None for layer in layers}) == 1
    return fits and are_dense and is_narrow and has_like_biases and (device.capability == 90 or device == INTERPRETER)


def streamed_linears(
    x: Tensor, layers: Sequence[AdaptedLayer], seed: Tensor | None, residual: Tensor | None, options: AdapterOptions
) -> list[Tensor]:
    rows, rank, widths = as_rows(x), len(layers[0].down), tuple(len(layer.weight) for layer in layers)
    (count, k), ranks = rows.shape, 16 if rank <= 16 else 32
    down_rows = ranks * layers[0].down.itemsize // 2  # the rows of a weight that have as many bytes
    tiles = fastest_tiles(device_info(x).sm_count, count, widths, k, down_rows)
    step = tiles.warps * tiles.depth
    split_k = ceil_div(k, tiles.splits * step) * step
    splits, outputs = ceil_div(k, split_k), [x.new_empty((*x.shape[:-1], n)) for n in widths]
    targets = (
        list(map(as_rows, outputs)) if splits == 1 else [empty_matrix(x, splits * count, widths[0], torch.float32)]
    )
    added = as_rows(residual) if residual is not None and splits == 1 else None
    count_gemm_flops(2.0 * count * k * sum(widths), x.dtype)
    launch(
        lora_streaming_kernel, (sum(ceil_div(n, tiles.cols) for n in widths), ceil_div(count, tiles.rows), splits),
        rows, seed, added,
        tuple((w, down, up, y, y.stride(0), len(w)) for (w, _, down, up), y in zip(layers, targets, strict=True)),
        tuple((layer.bias,) for layer in layers if layer.bias is not None), widths,
        rows.stride(0), 0 if added is None else added.stride(0), count, k, split_k, rank,
        options.scale / (1 - options.dropout), options.dropout, options.first_mask,
        DTYPE=DTYPES[options.dtype], PRECISION=exact_dot_precision(options.dtype),
        ROWS=tiles.rows, COLS=tiles.cols, RANKS=ranks, WARPS=tiles.warps, DEPTH=tiles.depth,
        PREFETCH_LINES=_PREFETCHED_BYTES // (128 * tiles.cols), **pdl_options(x), num_warps=tiles.warps,
        num_stages=1 + _PIPELINE_BYTES // (2 * step * (tiles.rows + tiles.cols + down_rows)),
    )  # fmt: skip
    if splits > 1:
        partials = targets[0].unflatten(0, (splits, count))
        run_epilogue([partials[0]], output_epilogue(outputs[0], residual), partials, with_pdl=True)
    return outputs


@functools.lru_cache(1024)
def fastest_tiles(sm_count: int, m: int, widths: tuple[int, ...], k: int, down_rows: int) -> AdapterTiles:
    """Every program reads its rows of x and all of `down` from L2, so narrow tiles fill the GPU but add traffic."""

    def microseconds(tiles: AdapterTiles) -> float:
        programs = tiles.splits * ceil_div(m, tiles.rows) * sum(ceil_div(n, tiles.cols) for n in widths)
        nbytes = (tiles.rows + tiles.cols + down_rows) * 2 * k / tiles.splits
        loads = max(ceil_div(programs, sm_count) * nbytes / SM_RATE, programs * nbytes / L2_RATE)
        return max(loads, 2 * sum(widths) * k / DRAM_RATE) + REDUCTION_MICROSECONDS * (tiles.splits > 1)

    sizes = itertools.product((16, 32) if m > 16 else (16,), (16, 32, 64), (1,) if len(widths) > 1 else (1, 2, 4, 8))
    return min(itertools.starmap(AdapterTiles, sizes), key=microseconds)
