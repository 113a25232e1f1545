"""Triton kernels for the gated RMSNorm, each with its launcher below it. They see tensors as [rows, groups, width]."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.gated_norm.op import GatedNormOptions
from megawatt.ops.norm.kernel.backward import sum_partials
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.gates import activate_gate
from megawatt.tiles.rows import aligned_stride, load_tile, row_sum, row_tile, store_tile, stride_multiple, tile_rows


class GatedNormTiles(NamedTuple):
    forward_elements: int
    forward_per_thread: int
    backward_elements: int
    backward_per_thread: int
    backward_warps_per_sm: int  # all must be resident at once, which 8 are whatever their registers
    backward_stages: int


# Measured on an H100, at groups of 128 and 1,024.
TILES = GatedNormTiles(2048, 16, 2048, 16, 8, 3)
_MAX_COLS = 8192  # the widest group that stays in registers


@triton.jit
def _load_group(tensor, group, rows, cols, mask):
    ptr, stride_row, stride_group = tensor
    return load_tile(ptr + group * stride_group, stride_row, rows, cols, mask)


@triton.jit
def _aligned(tensor, MULTIPLE: tl.constexpr):
    ptr, stride_row, stride_group = tensor
    return ptr, aligned_stride(stride_row, MULTIPLE), stride_group


@triton.jit
def _load_weight(weight_ptr, cols, width, ROWS: tl.constexpr):
    """Loads a copy for each row. A single row would get a layout of its own, to which Triton converts whole tiles."""
    cols = tl.broadcast_to(cols, [ROWS, cols.shape[1]])
    return tl.load(weight_ptr + cols, cols < width, 0.0).to(tl.float32)


@triton.jit
def _rstd(squares, width, eps):
    return tl.rsqrt(row_sum(squares) * (1.0 / width) + tl.cast(eps, tl.float32))


@triton.jit(do_not_specialize=["n_rows"])
def gated_norm_forward_kernel(
    y_ptr, x_rows, gate_rows, weight_ptr, stride_weight, n_rows: tl.int64, groups, width, eps,
    ACTIVATION: tl.constexpr, NORM_FIRST: tl.constexpr, WIDE: tl.constexpr, GATE_MULTIPLE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program owns one group of ROWS rows, in registers. A WIDE group does not fit, and is read twice."""
    PRECISE: tl.constexpr = y_ptr.dtype.element_ty == tl.float32
    rows, group = tile_rows(tl.program_id(0) // groups, ROWS), tl.cast(tl.program_id(0) % groups, tl.int64)
    gate_rows = _aligned(gate_rows, GATE_MULTIPLE)
    tile_cols = tl.arange(0, COLS)[None, :]  # [1, COLS]
    if WIDE:
        squares = tl.zeros([ROWS, COLS], tl.float32)
        for start in range(0, width, COLS):
            cols = start + tile_cols
            mask = (rows < n_rows) & (cols < width)
            u = _load_group(x_rows, group, rows, cols, mask)
            if not NORM_FIRST:
                u *= activate_gate(_load_group(gate_rows, group, rows, cols, mask), ACTIVATION, PRECISE)[0]
            squares += u * u
        wide_rstd = _rstd(squares, width, eps)
    for start in range(0, width if WIDE else COLS, COLS):
        cols = start + tile_cols
        mask = (rows < n_rows) & (cols < width)
        x, gate = _load_group(x_rows, group, rows, cols, mask), _load_group(gate_rows, group, rows, cols, mask)
        weight = _load_weight(weight_ptr + group * stride_weight, cols, width, ROWS)
        gated = x * activate_gate(gate, ACTIVATION, PRECISE)[0]
        rstd = wide_rstd if WIDE else _rstd(x * x if NORM_FIRST else gated * gated, width, eps)
        store_tile(y_ptr + group * width, groups * width, rows, cols, mask, gated * weight * rstd)


class _Grouping(NamedTuple):
    rows: int
    groups: int
    width: int
    stride_weight: int  # 0 where the groups are heads, which share the weight

    def strided(self, x: Tensor) -> tuple[Tensor, int, int]:
        x = x.reshape(self.rows, self.groups, self.width)
        x = x if x.stride(2) == 1 else x.contiguous()
        return x, x.stride(0), x.stride(1)


def _grouping(x: Tensor, gate: Tensor, group_size: int | None) -> _Grouping:
    width = x.shape[-1]
    if group_size is not None:
        return _Grouping(x.shape[:-1].numel(), width // group_size, group_size, group_size)
    # Heads that are a slice of a wider projection do not merge with the tokens into rows.
    if x.ndim > 2 and any(t.shape[-3] > 1 and t.stride(-3) != t.shape[-2] * t.stride(-2) for t in (x, gate)):
        return _Grouping(x.shape[:-2].numel(), x.shape[-2], width, 0)
    return _Grouping(x.shape[:-1].numel(), 1, width, 0)


def _arguments(x: Tensor, gate: Tensor, weight: Tensor, view: _Grouping, options: GatedNormOptions) -> tuple[Any, ...]:
    gate, stride_row, stride_group = view.strided(gate)
    return (
        view.strided(x), (gate, stride_row, stride_group), weight.contiguous(), view.stride_weight,
        view.rows, view.groups, view.width, options.eps,
        options.activation, options.norm_before_gate, view.width > _MAX_COLS, stride_multiple(stride_row),
    )  # fmt: skip


def gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, options: GatedNormOptions) -> Tensors:
    view, y = _grouping(x, gate, options.group_size), x.new_empty(x.shape, dtype=options.dtype)
    tile = row_tile(
        view.width, max_cols=_MAX_COLS, elements=TILES.forward_elements, per_thread=TILES.forward_per_thread
    )
    grid = (ceil_div(view.rows, tile.rows) * view.groups if view.width else 0,)
    launch(gated_norm_forward_kernel, grid, y, *_arguments(x, gate, weight, view, options), **tile.constants())
    return (y,)


@triton.jit(do_not_specialize=["n_rows"])
def gated_norm_backward_kernel(
    dx_ptr, dgate_ptr, partials_ptr, dy_rows, x_rows, gate_rows, weight_ptr, stride_weight, n_rows: tl.int64, groups,
    width, eps, ACTIVATION: tl.constexpr, NORM_FIRST: tl.constexpr, WIDE: tl.constexpr, GATE_MULTIPLE: tl.constexpr,
    PRECISE: tl.constexpr, STAGES: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A persistent program owns COLS columns of one group, and strides over tiles of ROWS rows.

    With u the norm's input, y = x * a * weight * rstd(u) in either order, and u gets the gradient -u * c through rstd,
    where c = rstd³ * mean(dy * x * a * weight). The weight's gradient stays in registers, and then goes to `partials`.
    A WIDE group has several programs, and each reads all of it for the two sums.
    """
    program, programs = tl.program_id(0) // groups, tl.num_programs(0) // groups
    group = tl.cast(tl.program_id(0) % groups, tl.int64)
    weight_ptr += group * stride_weight
    gate_rows = _aligned(gate_rows, GATE_MULTIPLE)
    tile_cols = tl.arange(0, COLS)[None, :]  # [1, COLS]
    cols = tl.program_id(1) * COLS + tile_cols
    weight, dweight = _load_weight(weight_ptr, cols, width, ROWS), tl.zeros([ROWS, COLS], tl.float32)
    for block in tl.range(program, tl.cdiv(n_rows, ROWS).to(tl.int32), programs, num_stages=STAGES):
        rows = tile_rows(block, ROWS)  # [ROWS, 1]
        if WIDE:
            squares, products = tl.zeros([ROWS, COLS], tl.float32), tl.zeros([ROWS, COLS], tl.float32)
            for start in range(0, width, COLS):
                part = start + tile_cols
                part_mask = (rows < n_rows) & (part < width)
                part_x = _load_group(x_rows, group, rows, part, part_mask)
                part_gate = _load_group(gate_rows, group, rows, part, part_mask)
                part_gated = part_x * activate_gate(part_gate, ACTIVATION, PRECISE)[0]
                squares += part_x * part_x if NORM_FIRST else part_gated * part_gated
                part_dy = _load_group(dy_rows, group, rows, part, part_mask)
                products += part_dy * _load_weight(weight_ptr, part, width, ROWS) * part_gated
        mask = (rows < n_rows) & (cols < width)
        x, gate = _load_group(x_rows, group, rows, cols, mask), _load_group(gate_rows, group, rows, cols, mask)
        dy = _load_group(dy_rows, group, rows, cols, mask)
        a, derivative = activate_gate(gate, ACTIVATION, PRECISE)
        gated = x * a
        if not WIDE:
            squares, products = x * x if NORM_FIRST else gated * gated, dy * gated * weight
        rstd = tl.where(rows < n_rows, _rstd(squares, width, eps), 0.0)  # without eps, a masked row's is infinite
        c = row_sum(products) * (1.0 / width) * rstd * rstd * rstd
        dweight += dy * gated * rstd
        dgated = dy * weight * rstd
        if not NORM_FIRST:
            dgated -= gated * c
        if dx_ptr is not None:
            dx = dgated * a - x * c if NORM_FIRST else dgated * a
            store_tile(dx_ptr + group * width, groups * width, rows, cols, mask, dx)
        if dgate_ptr is not None:
            store_tile(dgate_ptr + group * width, groups * width, rows, cols, mask, dgated * (x * derivative))
    if partials_ptr is not None:
        # `sum_partials` takes [rows, 2, N]. Groups that share the weight each have a row, and others share one.
        partials = partials_ptr + tl.program_id(0).to(tl.int64) * 2 * width - group * stride_weight + cols
        tl.store(partials, tl.sum(dweight, 0, keep_dims=True), cols < width)


def gated_norm_backward(
    dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor, needs: Sequence[bool], options: GatedNormOptions
) -> Tensors:
    dx, dgate, dweight = (
        t.new_empty(t.shape) if needed else None for t, needed in zip((x, gate, weight), needs, strict=True)
    )
    view, device = _grouping(x, gate, options.group_size), device_info(x)
    max_cols = _MAX_COLS if view.width <= _MAX_COLS else _MAX_COLS // 2
    tile = row_tile(
        view.width, max_cols=max_cols, elements=TILES.backward_elements, per_thread=TILES.backward_per_thread
    )
    col_blocks, per_sm = ceil_div(view.width, tile.cols), max(TILES.backward_warps_per_sm // tile.warps, 1)
    per_group = max(device.sm_count * per_sm // max(view.groups * col_blocks, 1), 1)
    programs = torch.sym_min(ceil_div(view.rows, tile.rows), per_group)
    prefetched = (TILES.backward_stages - 1) * tile.rows * tile.cols * (dy.itemsize + x.itemsize + gate.itemsize)
    stages = TILES.backward_stages if per_sm * (prefetched + 4096) <= device.shared_bytes else 1
    partial_rows = programs * (1 if view.stride_weight else view.groups)
    partials = None if dweight is None else x.new_empty((partial_rows, 2, weight.shape[0]), dtype=torch.float32)
    launch(
        gated_norm_backward_kernel, (programs * view.groups, col_blocks),
        dx, dgate, partials, view.strided(dy), *_arguments(x, gate, weight, view, options),
        PRECISE=options.dtype == torch.float32, STAGES=stages, **tile.constants(),
    )  # fmt: skip
    if partials is not None:
        sum_partials(partials, dweight, None)
    return dx, dgate, dweight
