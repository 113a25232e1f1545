"""The backward. With u the normalised input and g the gradient before the activation, every small gradient follows
from each channel's sums of g, g u and u. None of them is added up by atomics, so they repeat bit for bit.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.group_norm.kernel.tiles import (
    UNSPECIALISED,
    cut_of,
    load_affine,
    load_offset,
    load_term,
    locate,
    term_arguments,
    tile_at,
)
from megawatt.ops.group_norm.op import GroupOptions
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch import launch
from megawatt.tiles.activations import activate
from megawatt.tiles.rows import row_sum


@triton.jit(do_not_specialize=UNSPECIALISED)
def group_norm_backward_kernel(
    out_ptr, dy_ptr, x_ptr, statistics_ptr, means_ptr, terms, stride, size, groups, units, splits, steps,
    LAST: tl.constexpr, LOCAL: tl.constexpr, UNIT: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
    ACTIVATION: tl.constexpr,
):  # fmt: skip
    """Both passes over x. Without `means` a program writes its channels' three sums, and with them dx."""
    program = tl.program_id(0) if means_ptr is None else tl.num_programs(0) - 1 - tl.program_id(0)
    place, channels, channel_mask, walk = locate(
        program, stride, size, groups, units, splits, steps, LAST, LOCAL, UNIT, CHANNELS, POSITIONS
    )
    sample, group = place[0], 2 * (place[0] * groups + channels // units)
    center = tl.load(statistics_ptr + group, channel_mask, 0.0) - load_offset(terms, sample, channels, channel_mask)
    rstd = tl.load(statistics_ptr + group + 1, channel_mask, 0.0)
    factor, term = load_affine(terms, sample, channels, channel_mask)
    if means_ptr is not None:
        along_ones, along_unit = tl.load(means_ptr + group, channel_mask), tl.load(means_ptr + group + 1, channel_mask)
    grads = tl.zeros([CHANNELS, POSITIONS], tl.float32)
    products, unit_sums = grads, grads
    for step in tl.range(tl.cdiv(walk[2], POSITIONS), num_stages=3):
        offsets, mask = tile_at(walk, step, LAST, POSITIONS)
        unit = tl.where(mask, (tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32) - center) * rstd, 0.0)
        slope = activate(unit * factor + term, ACTIVATION, dy_ptr.dtype.element_ty == tl.float32)[1]
        grad = tl.load(dy_ptr + offsets, mask, 0.0).to(tl.float32) * slope
        if means_ptr is None:
            grads += grad
            products += grad * unit
            unit_sums += unit
        else:
            dx = (grad * factor - along_ones - unit * along_unit) * rstd
            tl.store(out_ptr + offsets, dx.to(out_ptr.dtype.element_ty), mask)
    if means_ptr is None:
        ptrs = out_ptr + (sample * groups * units + channels) * 3 * splits + place[2]
        tl.store(ptrs, row_sum(grads), channel_mask)
        tl.store(ptrs + splits, row_sum(products), channel_mask)
        tl.store(ptrs + 2 * splits, row_sum(unit_sums), channel_mask)


@triton.jit
def _sum_splits(partials_ptr, places, mask, splits, index):
    sums = tl.zeros([places.shape[0], 32], tl.float32)
    for start in range(0, splits, 32):
        lanes = start + tl.arange(0, 32)[None, :]
        sums += tl.load(partials_ptr + (places * 3 + index) * splits + lanes, mask & (lanes < splits), 0.0)
    return row_sum(sums)


@triton.jit
def _store_if(ptr, places, mask, values):
    if ptr is not None:
        tl.store(ptr + places, values.to(ptr.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["size", "groups", "width", "splits"])
def group_norm_backward_groups_kernel(
    means_ptr, shares_ptr, dembedding_ptr, dscale_ptr, dshift_ptr, partials_ptr, statistics_ptr, terms,
    size, groups, width, splits, CHANNELS: tl.constexpr,
):  # fmt: skip
    """A program owns one group of one sample. `shares` are that sample's, of the three gradients that are [C]."""
    group = tl.program_id(0).to(tl.int64)
    sample, length = group // groups, size.to(tl.float32)
    along_ones, along_unit = tl.zeros([CHANNELS, 1], tl.float32), tl.zeros([CHANNELS, 1], tl.float32)
    for phase in tl.static_range(2):
        for start in range(0, width, CHANNELS):
            lanes = start + tl.arange(0, CHANNELS)[:, None]
            channels, places, mask = group % groups * width + lanes, group * width + lanes, lanes < width
            weight = load_term(terms[2], sample, channels, mask, 1.0)
            scale = load_term(terms[4], sample, channels, mask, 1.0)
            grads = _sum_splits(partials_ptr, places, mask, splits, 0)
            if phase == 0:
                products = _sum_splits(partials_ptr, places, mask, splits, 1)
                along_ones += grads * weight * scale
                along_unit += products * weight * scale
                tl.store(shares_ptr + 3 * places + 1, products * scale, mask)
                tl.store(shares_ptr + 3 * places + 2, grads * scale, mask)
                bias = load_term(terms[3], sample, channels, mask, 0.0)
                _store_if(dscale_ptr, places, mask, products * weight + grads * bias)
                _store_if(dshift_ptr, places, mask, grads)
            else:
                unit_sums = _sum_splits(partials_ptr, places, mask, splits, 2)
                doffset = grads * weight * scale - along_ones * length - unit_sums * along_unit
                # A channel that is alone in its group loses its offset with its mean.
                doffset = tl.where(width > 1, doffset * tl.load(statistics_ptr + 2 * group + 1), 0.0)
                tl.store(shares_ptr + 3 * places, doffset, mask)
                _store_if(dembedding_ptr, places, mask, doffset)
        if phase == 0:
            ones_mean, unit_mean = tl.sum(along_ones) / (length * width), tl.sum(along_unit) / (length * width)
            tl.store(means_ptr + 2 * group, ones_mean)
            tl.store(means_ptr + 2 * group + 1, unit_mean)
            along_ones, along_unit = tl.zeros_like(along_ones) + ones_mean, tl.zeros_like(along_unit) + unit_mean


@triton.jit(do_not_specialize=["samples", "count"])
def group_norm_backward_params_kernel(
    shares_ptr, dconv_bias_ptr, dweight_ptr, dbias_ptr, samples, count, CHANNELS: tl.constexpr
):
    """In fp64, since a lane adds its samples one after another, and a batch may have tens of thousands."""
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    for index in tl.static_range(3):
        sums = tl.zeros([CHANNELS, 16], tl.float64)
        for start in range(0, samples, 16):
            lanes = (start + tl.arange(0, 16)[None, :]).to(tl.int64)
            mask = (channels < count) & (lanes < samples)
            sums += tl.load(shares_ptr + 3 * (lanes * count + channels) + index, mask, 0.0).to(tl.float64)
        out_ptr = dconv_bias_ptr if index == 0 else dweight_ptr if index == 1 else dbias_ptr
        _store_if(out_ptr, channels, channels < count, row_sum(sums).to(tl.float32))


def differentiate(
    dx: Tensor | None,
    dy: Tensor,
    x: Tensor,
    last: bool,
    statistics: Tensor,
    terms: Tensors,
    needs: Sequence[bool],
    options: GroupOptions,
) -> Tensors:
    """Fills dx. Returns the gradients of the terms."""
    grads = [None if t is None or not need else t.new_empty(t.shape) for t, need in zip(terms, needs, strict=True)]
    if x.numel() == 0:
        return tuple(None if grad is None else grad.zero_() for grad in grads)
    (samples, channels), groups = x.shape[:2], options.groups
    cut, given = cut_of(x, groups, last, forward=False), term_arguments(terms)
    sizes, constants = cut.arguments(x, groups)
    partials, means = statistics.new_empty((samples, channels, 3, cut.splits)), statistics.new_empty(statistics.shape)
    shares, constants["ACTIVATION"] = statistics.new_empty((samples, channels, 3)), options.activation
    launch(group_norm_backward_kernel, cut.grid(x), partials, dy, x, statistics, None, given, *sizes, **constants)
    launch(
        group_norm_backward_groups_kernel, (samples * groups,), means, shares, grads[1], *grads[4:], partials, statistics, given,
        x.shape[2:].numel(), groups, channels // groups, cut.splits, CHANNELS=32,
    )  # fmt: skip
    if dx is not None:
        launch(group_norm_backward_kernel, cut.grid(x), dx, dy, x, statistics, means, given, *sizes, **constants)
    if any(grads[at] is not None for at in (0, 2, 3)):
        launch(
            group_norm_backward_params_kernel,
            (ceil_div(channels, 64),),
            shares,
            grads[0],
            *grads[2:4],
            samples,
            channels,
            CHANNELS=64,
        )
    return tuple(grads)
