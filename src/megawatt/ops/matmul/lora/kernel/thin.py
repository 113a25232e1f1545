"""The thin GEMMs of LoRA adapters, each launch for all the layers that share an input.

They are bound by reading the activations, so dropout is replayed from its seed and the adapters are cast in registers.
A low-rank tensor is [layers, tokens, rank], with the rank padded by zeros to a multiple of 16.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.lora.options import AdapterOptions
from megawatt.runtime.arithmetic import ceil_div, clamp
from megawatt.runtime.device import device_info, exact_dot_precision
from megawatt.runtime.launch import launch
from megawatt.tiles.dropout import hash_cols, hash_rows, keep_threshold
from megawatt.tiles.pdl import pdl_options, pdl_wait
from megawatt.tiles.rows import tile_rows

_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class ThinTiles(NamedTuple):
    rows: int
    cols: int
    warps: int
    stages: int

    def constants(self, x: Tensor, rank: int, dtype: torch.dtype) -> dict[str, Any]:
        ranks = 16 if rank <= 16 else 32
        # Wider operands get narrower tiles, so that they fit the shared memory of any GPU.
        cols = max(self.cols * 2 // dtype.itemsize * 16 // ranks, 32)
        stages = self.stages if device_info(x).capability else 1  # Triton 3.6 fails to pipeline these for AMD
        tiles = {"ROWS": self.rows, "COLS": cols, "RANKS": ranks, "num_warps": self.warps, "num_stages": stages}
        return tiles | {"PRECISION": exact_dot_precision(dtype)}


# Measured on an H100. Dropout's hashes, and fp32's many small GEMMs, want more programs.
PROJECT_TILES, SHORT_PROJECT_TILES = ThinTiles(64, 128, 4, 4), ThinTiles(32, 128, 4, 4)
FACTOR_TILES, INPUT_TILES = ThinTiles(64, 64, 4, 4), ThinTiles(64, 64, 4, 1)
PROGRAMS_PER_SM = 4  # of the factors' gradients, which split the tokens until there are so many
_MAX_SPLIT_ROWS, _MAX_SPLITS = 256, 32


@triton.jit
def choose(jobs, index):
    """Returns jobs[index], where each job is a tuple of scalars."""
    chosen = jobs[0]
    for other in tl.static_range(1, len(jobs)):
        fields = ()
        for field in tl.static_range(len(chosen)):
            fields += (tl.where(index == other, jobs[other][field], chosen[field]),)  # type: ignore[assignment]
        chosen = fields
    return chosen


@triton.jit
def find_columns(widths, COLS: tl.constexpr):
    """Returns the matrix and its columns that a program owns, where the grid's first axis runs over all matrices."""
    block, index, first_block, end = tl.program_id(0), 0, 0, 0
    for earlier in tl.static_range(len(widths) - 1):
        end += tl.cdiv(widths[earlier], COLS)
        index, first_block = tl.where(block >= end, earlier + 1, index), tl.where(block >= end, end, first_block)
    return index, (block - first_block) * COLS + tl.arange(0, COLS)[None, :]


@triton.jit
def _dot(a, b, acc, PRECISION: tl.constexpr):
    """Returns acc + a @ b. Beside a bf16 operand, an fp32 one is the sum of two bf16 parts."""
    if a.dtype == tl.bfloat16 and b.dtype == tl.float32:
        high = b.to(tl.bfloat16)
        return tl.dot(a, high, tl.dot(a, (b - high.to(tl.float32)).to(tl.bfloat16), acc))
    elif a.dtype == tl.float32 and b.dtype == tl.bfloat16:
        high = a.to(tl.bfloat16)
        return tl.dot(high, b, tl.dot((a - high.to(tl.float32)).to(tl.bfloat16), b, acc))
    elif a.dtype == tl.float32 or b.dtype == tl.float32:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision=PRECISION)
    else:
        return tl.dot(a, b, acc)


@triton.jit
def dropped(tile, seed, mask_index, rows, cols, rate):
    """Zeroes what dropout drops. The callers' scale makes up for it."""
    is_kept = hash_rows(seed, mask_index, rows) * hash_cols(seed, cols) >= keep_threshold(rate)
    return tl.where(is_kept, tile, tl.zeros_like(tile))


@triton.jit(do_not_specialize=["count", "first_mask"])
def lora_project_kernel(
    out_ptr, narrow_ptr, seed_ptr, jobs, casts, count, rank, padded_rank, scale, rate, first_mask,
    TRANSPOSED: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, SPLIT: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, RANKS: tl.constexpr, USE_PDL: tl.constexpr = False,
):  # fmt: skip
    """A program owns [ROWS, RANKS] of one layer's scale * dropout(x) @ factor, and loops over the columns of x.

    A job is (x, its row stride, its width, factor). The factor is [rank, width], or [width, rank] if TRANSPOSED.
    `narrow_ptr` gets the result in 16 bits too. Each of `casts` is a (source, target, rows) of `rank` columns, which
    the layer's programs copy between them to save a launch.

    With SPLIT (split-K), the grid's first axis also runs over splits, and each stores its own low-rank tensor in fp32.
    """
    pdl_wait(USE_PDL)
    layer, row_block, split, splits = tl.program_id(1), tl.program_id(0), 0, 1
    if SPLIT:
        splits = tl.num_programs(0) // tl.cdiv(count, ROWS)
        row_block, split = row_block // splits, row_block % splits
    rows = tile_rows(row_block, ROWS)
    ranks = tl.program_id(2) * RANKS + tl.arange(0, RANKS)[None, :]
    x_ptr, stride_x, width, factor_ptr = choose(jobs, layer)
    if seed_ptr is not None:
        seed = tl.load(seed_ptr)
    acc = tl.zeros([ROWS, RANKS], tl.float32)
    for start in range(split * COLS, width, splits * COLS):
        cols = tl.multiple_of(start, COLS) + tl.arange(0, COLS)
        x = tl.load(x_ptr + rows * stride_x + cols[None, :], (rows < count) & (cols[None, :] < width), 0.0)
        if seed_ptr is not None:
            x = dropped(x, seed, first_mask + layer, rows, cols[None, :], rate)
        offsets = cols[:, None] * rank + ranks if TRANSPOSED else ranks * width + cols[:, None]
        factor = tl.load(factor_ptr + offsets, (cols[:, None] < width) & (ranks < rank), 0.0)
        acc = _dot(x, factor.to(DTYPE), acc, PRECISION)  # [ROWS, COLS] @ [COLS, RANKS]
    acc *= tl.cast(scale, tl.float32)
    out_offsets, out_mask = (
        ((split * tl.num_programs(1) + layer).to(tl.int64) * count + rows) * padded_rank + ranks,
        (rows < count) & (ranks < padded_rank),
    )
    tl.store(out_ptr + out_offsets, acc.to(out_ptr.dtype.element_ty), out_mask)
    if narrow_ptr is not None:
        tl.store(narrow_ptr + out_offsets, acc.to(narrow_ptr.dtype.element_ty), out_mask)
    if len(casts) > 0:
        source_ptr, target_ptr, height = choose(casts, layer)
        for first in range(tl.program_id(0) * 64, height, tl.num_programs(0) * 64):
            own = first + tl.arange(0, 64)[:, None]
            mask = (own < height) & (ranks < rank)
            copied = tl.load(source_ptr + own * rank + ranks, mask).to(target_ptr.dtype.element_ty)
            tl.store(target_ptr + own * padded_rank + ranks, copied, mask)


@triton.jit(do_not_specialize=["splits"])
def lora_sum_projections_kernel(
    out_ptr, narrow_ptr, partials_ptr, size, splits, SPLITS: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr
):
    """A program owns BLOCK elements of a low-rank tensor, and adds up their splits."""
    pdl_wait(USE_PDL)
    offsets, each = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, SPLITS)[:, None]
    total = tl.sum(tl.load(partials_ptr + each * size + offsets, (each < splits) & (offsets < size), 0.0), 0)
    tl.store(out_ptr + offsets, total.to(out_ptr.dtype.element_ty), offsets < size)
    if narrow_ptr is not None:
        tl.store(narrow_ptr + offsets, total.to(narrow_ptr.dtype.element_ty), offsets < size)


@triton.jit(do_not_specialize=["count", "split_rows"])
def lora_factor_grads_kernel(
    partials_ptr, seed_ptr, jobs, widths, count, padded_rank, split_rows, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    """A program owns [RANKS, COLS] of one low_rankᵀ @ dropout(x), and loops over one split of the tokens.

    A job is (x, its row stride, its width, low_rank, the dropout's rate, its mask). `lora_sum_splits_kernel` adds up
    the splits, in a fixed order.
    """
    index, cols = find_columns(widths, COLS)
    x_ptr, stride_x, width, low_rank_ptr, rate, mask_index = choose(jobs, index)
    split, ranks = tl.program_id(1), tl.program_id(2) * RANKS + tl.arange(0, RANKS)
    if seed_ptr is not None:
        seed = tl.load(seed_ptr)
    acc = tl.zeros([RANKS, COLS], tl.float32)
    for start in range(split * split_rows, tl.minimum((split + 1) * split_rows, count), ROWS):
        rows = tl.cast(start, tl.int64) + tl.arange(0, ROWS)[:, None]
        x = tl.load(x_ptr + rows * stride_x + cols, (rows < count) & (cols < width), 0.0)
        if seed_ptr is not None:
            x = dropped(x, seed, mask_index, rows, cols, rate)
        low_rank_mask = (rows < count) & (ranks[None, :] < padded_rank)
        low_rank = tl.load(low_rank_ptr + rows * padded_rank + ranks[None, :], low_rank_mask, 0.0)
        acc = _dot(low_rank.T, x, acc, PRECISION)  # [RANKS, ROWS] @ [ROWS, COLS]
    tile = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * tl.num_programs(1) + split
    tl.store(partials_ptr + tile_rows(tile, RANKS) * COLS + tl.arange(0, COLS)[None, :], acc)


@triton.jit(do_not_specialize=["splits"])
def lora_sum_splits_kernel(partials_ptr, jobs, widths, rank, splits, COLS: tl.constexpr, RANKS: tl.constexpr):
    """A program owns [RANKS, COLS] of one factor's gradient. A job is (it, its two strides, its width)."""
    index, cols = find_columns(widths, COLS)
    grad_ptr, stride_rank, stride_col, width = choose(jobs, index)
    first_tile = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * splits
    acc = tl.zeros([RANKS, COLS], tl.float32)
    for split in range(splits):
        acc += tl.load(partials_ptr + tile_rows(first_tile + split, RANKS) * COLS + tl.arange(0, COLS)[None, :])
    ranks = tl.program_id(1) * RANKS + tl.arange(0, RANKS)[:, None]
    pointers = grad_ptr + ranks * stride_rank + cols * stride_col
    tl.store(pointers, acc.to(grad_ptr.dtype.element_ty), (ranks < rank) & (cols < width))


@triton.jit(do_not_specialize=["count", "first_mask"])
def lora_input_grad_kernel(
    dx_ptr, low_rank_ptr, seed_ptr, factors, count, width, rank, padded_rank, rate, first_mask,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    """A program owns [ROWS, COLS] of dx, and adds dropout(low_rank @ factor) of each layer to it."""
    rows, cols = tile_rows(tl.program_id(0), ROWS), tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    dtype: tl.constexpr = dx_ptr.dtype.element_ty
    mask = (rows < count) & (cols < width)
    dx = tl.load(dx_ptr + rows * width + cols, mask).to(tl.float32)
    for layer in tl.static_range(len(factors)):
        acc = tl.zeros([ROWS, COLS], tl.float32)
        for start in range(0, rank, RANKS):
            ranks = start + tl.arange(0, RANKS)
            offsets = (tl.cast(count, tl.int64) * layer + rows) * padded_rank + ranks[None, :]
            low_rank = tl.load(low_rank_ptr + offsets, (rows < count) & (ranks[None, :] < padded_rank), 0.0)
            factor_mask = (ranks[:, None] < rank) & (cols < width)
            factor = tl.load(factors[layer] + ranks[:, None] * width + cols, factor_mask, 0.0)
            acc = _dot(low_rank.to(dtype), factor.to(dtype), acc, PRECISION)  # [ROWS, RANKS] @ [RANKS, COLS]
        if seed_ptr is not None:
            acc = dropped(acc, tl.load(seed_ptr), first_mask + layer, rows, cols, rate)
        dx += acc
    tl.store(dx_ptr + rows * width + cols, dx.to(dtype), mask)


def project(
    xs: Sequence[Tensor],
    factors: Sequence[Tensor],
    options: AdapterOptions,
    *,
    transposed: bool = False,
    seed: Tensor | None = None,
    narrow: Tensor | None = None,
    casts: Sequence[tuple[Tensor, Tensor]] = (),
) -> Tensor:
    """Returns the low-rank tensor of each x @ factorᵀ, or x @ factor if `transposed`, times the adapter's scale."""
    count, rank = len(xs[0]), factors[0].shape[int(transposed)]
    out = empty_low_rank(xs[0], len(xs), rank, options.dtype)
    tiles = PROJECT_TILES if seed is None and xs[0].dtype == torch.bfloat16 else SHORT_PROJECT_TILES
    constants = tiles.constants(xs[0], rank, options.dtype)
    # With few rows, one program would read a whole factor, and copy all of `casts`.
    is_split = options.may_split and count <= _MAX_SPLIT_ROWS
    splits = min(ceil_div(xs[0].shape[1], constants["COLS"]), _MAX_SPLITS) if is_split else 1
    partials = out.new_empty((splits, *out.shape), dtype=torch.float32) if splits > 1 else None
    pdl = {} if partials is None else pdl_options(out)
    launch(
        lora_project_kernel, (ceil_div(count, tiles.rows) * splits, len(xs), ceil_div(rank, constants["RANKS"])),
        *((out, narrow) if partials is None else (partials, None)), seed,
        tuple((x, x.stride(0), x.shape[1], factor.contiguous()) for x, factor in zip(xs, factors, strict=True)),
        tuple((source.contiguous(), target, len(source)) for source, target in casts),
        count, rank, out.shape[2], options.scale / (1 - options.dropout), options.dropout, options.first_mask,
        TRANSPOSED=transposed, DTYPE=_DTYPES[options.dtype], SPLIT=splits > 1, **constants, **pdl,
    )  # fmt: skip
    if partials is not None:
        grid, sizes = (ceil_div(out.numel(), 128),), {"SPLITS": _MAX_SPLITS, "BLOCK": 128}
        launch(lora_sum_projections_kernel, grid, out, narrow, partials, out.numel(), splits, **sizes, **pdl)
    return out


def empty_low_rank(x: Tensor, layers: int, rank: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty((layers, len(x), ceil_div(rank, 16) * 16), dtype=dtype)


class FactorGrad(NamedTuple):
    """One low_rankᵀ @ dropout(x) to compute."""

    out: Tensor  # [rank, width], with any strides
    low_rank: Tensor
    x: Tensor
    dropout: float = 0.0
    mask: int = 0


def fill_factor_grads(jobs: Sequence[FactorGrad], seed: Tensor | None) -> None:
    first, widths = jobs[0], tuple(job.x.shape[1] for job in jobs)
    (count, padded_rank), rank = first.low_rank.shape, len(first.out)
    constants = FACTOR_TILES.constants(first.x, rank, first.low_rank.dtype)
    tile = {name: constants[name] for name in ("RANKS", "COLS")}
    col_blocks, rank_blocks = sum(ceil_div(width, tile["COLS"]) for width in widths), ceil_div(rank, tile["RANKS"])
    steps, programs = ceil_div(count, FACTOR_TILES.rows), PROGRAMS_PER_SM * device_info(first.x).sm_count
    splits = clamp(programs // (col_blocks * rank_blocks), 1, max(steps // 4, 1))
    partials = first.x.new_empty((rank_blocks * col_blocks * splits, *tile.values()), dtype=torch.float32)
    launch(
        lora_factor_grads_kernel, (col_blocks, splits, rank_blocks), partials, seed,
        tuple((x, x.stride(0), x.shape[1], low_rank, rate, mask) for _, low_rank, x, rate, mask in jobs),
        widths, count, padded_rank, ceil_div(steps, splits) * FACTOR_TILES.rows, **constants,
    )  # fmt: skip
    outputs = tuple((job.out, *job.out.stride(), job.out.shape[1]) for job in jobs)
    launch(lora_sum_splits_kernel, (col_blocks, rank_blocks), partials, outputs, widths, rank, splits, **tile)


def add_input_grad(
    dx: Tensor, low_rank: Tensor, downs: Sequence[Tensor], seed: Tensor | None, options: AdapterOptions
) -> None:
    """Adds the adapters' part to dx, which is a contiguous matrix."""
    (count, width), rank = dx.shape, len(downs[0])
    constants = INPUT_TILES.constants(dx, rank, dx.dtype)
    launch(
        lora_input_grad_kernel, (ceil_div(count, INPUT_TILES.rows), ceil_div(width, constants["COLS"])),
        dx, low_rank, seed, tuple(down.contiguous() for down in downs),
        count, width, rank, low_rank.shape[2], options.dropout, options.first_mask, **constants,
    )  # fmt: skip
