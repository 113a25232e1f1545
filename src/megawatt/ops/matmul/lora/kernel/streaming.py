"""Layers with LoRA adapters on the few rows of a decode step, as one launch for all that share an input.

Such a step waits for its launches and its weights. So each program computes dropout(x) downᵀ for itself, from the tiles
of x that it reads anyway.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.gemm import empty_matrix
from megawatt.ops.matmul.kernel.epilogues import run_epilogue
from megawatt.ops.matmul.kernel.main_loop import OperandTileIndex, prefetch_operand
from megawatt.ops.matmul.layers import output_epilogue
from megawatt.ops.matmul.lora.kernel.thin import choose, dropped, find_columns
from megawatt.ops.matmul.lora.options import AdapterOptions
from megawatt.ops.matmul.lora.reference import AdaptedLayer
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import INTERPRETER, device_info
from megawatt.runtime.launch import launch
from megawatt.runtime.observer import count_gemm_flops
from megawatt.tiles.pdl import pdl_options, pdl_wait
from megawatt.tiles.rows import as_rows

MAX_ROWS, MAX_RANK = 64, 32  # beyond which the repeated work costs more than the launches that it saves
_PIPELINE_BYTES, _PREFETCHED_BYTES = 192 << 10, 64 << 10
_ROWS, _WARPS, _DEPTH = 16, 4, 64  # the fastest on an H200; a warp's step along K is a line of 128 bytes


class AdapterTiles(NamedTuple):
    cols: int
    splits: int  # of K, among programs

    def split_k(self, k: int) -> int:
        return ceil_div(k, self.splits * _WARPS * _DEPTH) * _WARPS * _DEPTH

    def buffers(self, down_rows: int) -> int:
        return _PIPELINE_BYTES // (2 * _WARPS * _DEPTH * (2 * _ROWS + self.cols + down_rows))


@triton.jit
def _sum_of_four(acc):
    """Sums over the first axis. Splitting gathers it in registers, where `tl.sum` would shuffle each element."""
    even, odd = acc.permute(1, 2, 0).reshape(acc.shape[1], acc.shape[2], 2, 2).split()
    even, odd = (even + odd).split()
    return even + odd


@triton.jit(do_not_specialize=["count", "first_mask"])
def lora_streaming_kernel(
    x_ptr, seed_ptr, residual_ptr, jobs, biases, widths, stride_x, stride_residual, count, k, split_k, rank,
    scale, rate, first_mask,
    KEEPS_FP32: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, RANKS: tl.constexpr,
    WARPS: tl.constexpr, DEPTH: tl.constexpr, USE_PDL: tl.constexpr, PREFETCH_LINES: tl.constexpr,
):  # fmt: skip
    """A program owns [ROWS, COLS] of one layer's output, over one split of K. A job is (weight, down, up, output, its
    row stride, its width), and the splits of an output lie one below the other.

    The warps divide each step along K, as the batch of a dot. So no two hash the same elements of x, and each has
    many independent MMAs in flight.
    """
    layer, cols = find_columns(widths, COLS)
    weight_ptr, down_ptr, up_ptr, out_ptr, stride_out, n = choose(jobs, layer)
    cols = tl.max_contiguous(tl.multiple_of(cols.reshape(COLS), COLS), COLS)
    rows, split, ranks = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(2), tl.arange(0, RANKS)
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
            # A load of its own, since a tile that is read in two layouts is not swizzled in shared memory.
            x = tl.load(x_ptr + ks[:, None, :], ks[:, None, :] < k, 0.0, eviction_policy="evict_last")
            x = dropped(x, seed, first_mask + layer, rows[None, :, None], ks[:, None, :], rate)
        if KEEPS_FP32:  # as the sum of two bf16 parts. A mask costs less than a conversion.
            high = (down.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
            low_rank, down = tl.dot(x, (down - high).to(x.dtype), low_rank), high
        low_rank = tl.dot(x, down.to(x.dtype), low_rank)

    dtype: tl.constexpr = x_ptr.dtype.element_ty
    inner = (_sum_of_four(low_rank) * tl.cast(scale, tl.float32)).to(dtype)
    y = tl.dot(inner, up.to(dtype), _sum_of_four(acc))  # [ROWS, RANKS] @ [RANKS, COLS]
    rows, cols = rows.to(tl.int64)[:, None], cols[None, :]
    mask = (rows < count) & (cols < n)
    if len(biases) > 0:
        y += tl.load(choose(biases, layer)[0] + cols, (cols < n) & (split == 0), 0.0).to(tl.float32)
    if residual_ptr is not None:
        y += tl.load(residual_ptr + rows * stride_residual + cols, mask).to(tl.float32)
    tl.store(out_ptr + (split * count + rows) * stride_out + cols, y.to(out_ptr.dtype.element_ty), mask)


def tiles_for(x: Tensor, layers: Sequence[AdaptedLayer], options: AdapterOptions) -> AdapterTiles | None:
    """Returns the tiles for a call that needs no gradient, or None if separate launches must run it or are faster."""
    device, k = device_info(x), x.shape[-1]
    fits = 0 < x.numel() <= MAX_ROWS * k and k % 16 == 0 and len(layers[0].down) <= MAX_RANK
    are_dense = all(each.is_contiguous() and each.numel() for layer in layers for each in layer if each is not None)
    is_narrow = x.itemsize == 2 and not options.fp8 and (x.dtype == torch.bfloat16 or options.dtype == x.dtype)
    has_like_biases = len({layer.bias is None for layer in layers}) == 1
    if not (
        fits and are_dense and is_narrow and has_like_biases and (device.capability == 90 or device == INTERPRETER)
    ):
        return None
    widths = tuple(len(layer.weight) for layer in layers)
    return fastest_tiles(device.sm_count, x.numel() // k, widths, k, _down_rows(layers[0].down))


def streamed_linears(
    x: Tensor,
    layers: Sequence[AdaptedLayer],
    seed: Tensor | None,
    residual: Tensor | None,
    options: AdapterOptions,
    tiles: AdapterTiles,
) -> list[Tensor]:
    rows, down, widths = as_rows(x), layers[0].down, [len(layer.weight) for layer in layers]
    count, k = rows.shape
    splits = ceil_div(k, split_k := tiles.split_k(k))
    outputs = [x.new_empty((*x.shape[:-1], n)) for n in widths]
    targets = [*map(as_rows, outputs)] if splits == 1 else [empty_matrix(x, splits * count, widths[0], torch.float32)]
    added = as_rows(residual) if residual is not None and splits == 1 else None
    count_gemm_flops(2.0 * count * k * sum(widths), x.dtype)
    launch(
        lora_streaming_kernel, (sum(ceil_div(n, tiles.cols) for n in widths), ceil_div(count, _ROWS), splits),
        rows, seed, added,
        tuple((w, a, b, y, y.stride(0), len(w)) for (w, _, a, b), y in zip(layers, targets, strict=True)),
        tuple((layer.bias,) for layer in layers if layer.bias is not None), tuple(widths),
        rows.stride(0), 0 if added is None else added.stride(0), count, k, split_k, len(down),
        options.scale / (1 - options.dropout), options.dropout, options.first_mask,
        KEEPS_FP32=options.dtype == torch.float32, ROWS=_ROWS, COLS=tiles.cols, RANKS=_padded_rank(down),
        WARPS=_WARPS, DEPTH=_DEPTH, PREFETCH_LINES=_PREFETCHED_BYTES // (128 * tiles.cols), **pdl_options(x),
        num_warps=_WARPS, num_stages=1 + tiles.buffers(_down_rows(down)),
    )  # fmt: skip
    if splits > 1:
        partials = targets[0].unflatten(0, (splits, count))
        run_epilogue([partials[0]], output_epilogue(outputs[0], residual), partials, with_pdl=True)
    return outputs


@functools.lru_cache(1024)
def fastest_tiles(sm_count: int, m: int, widths: tuple[int, ...], k: int, down_rows: int) -> AdapterTiles | None:
    """Compares estimates in microseconds, which are fitted to an H200 at the shapes of Qwen3-0.6B and Llama-3-8B."""
    from_memory = 2 * sum(widths) * k / 3.5e6

    def microseconds(tiles: AdapterTiles) -> float:
        programs = tiles.splits * ceil_div(m, _ROWS) * sum(ceil_div(n, tiles.cols) for n in widths)
        loop = (1.8 + tiles.cols / 40 + down_rows / 32) * tiles.split_k(k) / 1024
        reduction = 1 + tiles.splits / 4 if tiles.splits > 1 else 0
        waves = ceil_div(programs, sm_count)  # of which only the first has its weights prefetched
        return max(waves * (4.5 + loop) + 3 * (waves - 1), 4.5 + from_memory) + reduction

    all_splits = (1,) if len(widths) > 1 else (1, 2, 4, 8)
    candidates = (AdapterTiles(cols, splits) for cols in (16, 32, 64, 128) for splits in all_splits)
    best = min((tiles for tiles in candidates if tiles.buffers(down_rows) > 1), key=microseconds)
    return best if microseconds(best) < 5 + 5 * len(widths) + from_memory else None


def _padded_rank(down: Tensor) -> int:
    return 16 if len(down) <= 16 else 32


def _down_rows(down: Tensor) -> int:
    """Returns the number of a weight's rows that have as many bytes as the factor."""
    return _padded_rank(down) * down.itemsize // 2
