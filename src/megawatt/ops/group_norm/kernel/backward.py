"""GroupNorm's backward.

With x_hat the normalised input and dz the gradient before the activation, every gradient but dx follows from each
channel's sums of dz, dz * x_hat and x_hat. No sum uses atomics, so the results are deterministic.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.group_norm.kernel.terms import load_affine, load_input_bias, load_term, term_arguments
from megawatt.ops.group_norm.kernel.tiling import UNSPECIALISED, choose_tiling, locate, tile_at
from megawatt.ops.group_norm.op import GroupNormOptions
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch import launch
from megawatt.tiles.activations import activate
from megawatt.tiles.rows import row_sum


@triton.jit(do_not_specialize=UNSPECIALISED)
def group_norm_backward_kernel(
    out_ptr, dy_ptr, x_ptr, statistics_ptr, means_ptr, terms, stride, length, groups, group_units, splits, split_tiles,
    CHANNELS_LAST: tl.constexpr, WHOLE_GROUP: tl.constexpr, UNIT: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_L: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """A program owns one split of BLOCK_C channels, in either of the two passes over x.

    The first pass has no `means`, and stores each channel's three sums in `out` [N, C, 3, splits]. The second stores
    dx, and goes through x in reverse, since what was read last is still in L2.
    """
    program = tl.program_id(0) if means_ptr is None else tl.num_programs(0) - 1 - tl.program_id(0)
    sample, split, channels, part = locate(
        program, stride, length, groups, group_units, splits, split_tiles,
        CHANNELS_LAST, WHOLE_GROUP, UNIT, BLOCK_C, BLOCK_L,
    )  # fmt: skip
    channel_mask, group_offsets = part.channel_mask, 2 * (sample * groups + channels // group_units)
    mean = tl.load(statistics_ptr + group_offsets, channel_mask, 0.0)
    center = mean - load_input_bias(terms, sample, channels, channel_mask)
    rstd = tl.load(statistics_ptr + group_offsets + 1, channel_mask, 0.0)
    gamma, beta = load_affine(terms, sample, channels, channel_mask)
    if means_ptr is not None:
        grad_mean = tl.load(means_ptr + group_offsets, channel_mask)
        dot_mean = tl.load(means_ptr + group_offsets + 1, channel_mask)
    sum_dz = tl.zeros([BLOCK_C, BLOCK_L], tl.float32)
    sum_dz_x_hat, sum_x_hat = sum_dz, sum_dz
    for step in tl.range(tl.cdiv(part.length, BLOCK_L), num_stages=3):
        offsets, mask = tile_at(part, step, CHANNELS_LAST, BLOCK_L)
        x_hat = tl.where(mask, (tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32) - center) * rstd, 0.0)
        _, derivative = activate(x_hat * gamma + beta, ACTIVATION, dy_ptr.dtype.element_ty == tl.float32)
        dz = tl.load(dy_ptr + offsets, mask, 0.0).to(tl.float32) * derivative
        if means_ptr is None:
            sum_dz += dz
            sum_dz_x_hat += dz * x_hat
            sum_x_hat += x_hat
        else:
            dx = (dz * gamma - grad_mean - x_hat * dot_mean) * rstd
            tl.store(out_ptr + offsets, dx.to(out_ptr.dtype.element_ty), mask)
    if means_ptr is None:
        ptrs = out_ptr + (sample * groups * group_units + channels) * 3 * splits + split
        tl.store(ptrs, row_sum(sum_dz), channel_mask)
        tl.store(ptrs + splits, row_sum(sum_dz_x_hat), channel_mask)
        tl.store(ptrs + 2 * splits, row_sum(sum_x_hat), channel_mask)


@triton.jit
def _sum_splits(partials_ptr, offsets, mask, splits, index):
    """Returns the `index`-th of each channel's three sums, added up over the splits."""
    sums = tl.zeros([offsets.shape[0], 32], tl.float32)
    for start in range(0, splits, 32):
        cols = start + tl.arange(0, 32)[None, :]
        sums += tl.load(partials_ptr + (offsets * 3 + index) * splits + cols, mask & (cols < splits), 0.0)
    return row_sum(sums)


@triton.jit
def _store_optional(ptr, offsets, mask, values):
    if ptr is not None:
        tl.store(ptr + offsets, values.to(ptr.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["length", "groups", "group_size", "splits"])
def group_norm_backward_groups_kernel(
    means_ptr, sample_grads_ptr, dembedding_ptr, dscale_ptr, dshift_ptr, partials_ptr, statistics_ptr, terms,
    length, groups, group_size, splits, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """A program owns one group of one sample, and reduces the first pass's sums.

    It stores the group's means of dx_hat = dz * gamma and of dx_hat * x_hat, the gradients that are [N, C], and in
    `sample_grads` [N, C, 3] this sample's part of dconv_bias, dweight and dbias. The gradient of the input bias needs
    the means, and so takes a second phase.
    """
    _conv_bias, _embedding, weight_term, bias_term, scale_term, _shift = terms
    group = tl.program_id(0).to(tl.int64)
    sample, count = group // groups, length.to(tl.float32)
    grad_acc, dot_acc = tl.zeros([BLOCK_C, 1], tl.float32), tl.zeros([BLOCK_C, 1], tl.float32)
    for phase in tl.static_range(2):
        for start in range(0, group_size, BLOCK_C):
            rows = start + tl.arange(0, BLOCK_C)[:, None]
            channels, offsets, mask = group % groups * group_size + rows, group * group_size + rows, rows < group_size
            weight = load_term(weight_term, sample, channels, mask, 1.0)
            scale = load_term(scale_term, sample, channels, mask, 1.0)
            sum_dz = _sum_splits(partials_ptr, offsets, mask, splits, 0)
            if phase == 0:
                sum_dz_x_hat = _sum_splits(partials_ptr, offsets, mask, splits, 1)
                grad_acc += sum_dz * weight * scale
                dot_acc += sum_dz_x_hat * weight * scale
                tl.store(sample_grads_ptr + 3 * offsets + 1, sum_dz_x_hat * scale, mask)
                tl.store(sample_grads_ptr + 3 * offsets + 2, sum_dz * scale, mask)
                bias = load_term(bias_term, sample, channels, mask, 0.0)
                _store_optional(dscale_ptr, offsets, mask, sum_dz_x_hat * weight + sum_dz * bias)
                _store_optional(dshift_ptr, offsets, mask, sum_dz)
            else:  # the accumulators now hold the means
                sum_x_hat = _sum_splits(partials_ptr, offsets, mask, splits, 2)
                dinput_bias = sum_dz * weight * scale - grad_acc * count - sum_x_hat * dot_acc
                # A channel that is alone in its group loses its input bias with its mean.
                dinput_bias = tl.where(group_size > 1, dinput_bias * tl.load(statistics_ptr + 2 * group + 1), 0.0)
                tl.store(sample_grads_ptr + 3 * offsets, dinput_bias, mask)
                _store_optional(dembedding_ptr, offsets, mask, dinput_bias)
        if phase == 0:
            grad_mean, dot_mean = tl.sum(grad_acc) / (count * group_size), tl.sum(dot_acc) / (count * group_size)
            tl.store(means_ptr + 2 * group, grad_mean)
            tl.store(means_ptr + 2 * group + 1, dot_mean)
            grad_acc, dot_acc = tl.zeros_like(grad_acc) + grad_mean, tl.zeros_like(dot_acc) + dot_mean


@triton.jit(do_not_specialize=["samples", "n_channels"])
def group_norm_backward_params_kernel(
    sample_grads_ptr, dconv_bias_ptr, dweight_ptr, dbias_ptr, samples, n_channels, BLOCK_C: tl.constexpr
):
    """A program owns BLOCK_C channels, and sums `sample_grads` over the batch.

    It sums in fp64, since a lane adds its samples one after another, and a batch may have tens of thousands.
    """
    channels = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    for index in tl.static_range(3):
        sums = tl.zeros([BLOCK_C, 16], tl.float64)
        for start in range(0, samples, 16):
            cols = (start + tl.arange(0, 16)[None, :]).to(tl.int64)
            mask = (channels < n_channels) & (cols < samples)
            sums += tl.load(sample_grads_ptr + 3 * (cols * n_channels + channels) + index, mask, 0.0).to(tl.float64)
        out_ptr = dconv_bias_ptr if index == 0 else dweight_ptr if index == 1 else dbias_ptr
        _store_optional(out_ptr, channels, channels < n_channels, row_sum(sums).to(tl.float32))


def launch_backward(
    dx: Tensor | None,
    dy: Tensor,
    x: Tensor,
    channels_last: bool,
    statistics: Tensor,
    terms: Sequence[Tensor | None],
    needs: Sequence[bool],
    options: GroupNormOptions,
) -> Tensors:
    """Fills dx, and returns the gradients of the terms."""
    grads = [None if t is None or not need else t.new_empty(t.shape) for t, need in zip(terms, needs, strict=True)]
    if x.numel() == 0:
        return tuple(None if grad is None else grad.zero_() for grad in grads)
    dconv_bias, dembedding, dweight, dbias, dscale, dshift = grads
    (samples, channels), groups = x.shape[:2], options.groups
    tiling, term_args = choose_tiling(x, groups, channels_last, forward=False), term_arguments(terms)
    grid, (sizes, constants) = tiling.grid(x), tiling.arguments(x, groups)
    constants["ACTIVATION"] = options.activation
    partials = statistics.new_empty((samples, channels, 3, tiling.splits))
    means = statistics.new_empty(statistics.shape)
    sample_grads = statistics.new_empty((samples, channels, 3))

    launch(group_norm_backward_kernel, grid, partials, dy, x, statistics, None, term_args, *sizes, **constants)
    launch(
        group_norm_backward_groups_kernel, (samples * groups,), means, sample_grads, dembedding, dscale, dshift,
        partials, statistics, term_args, x.shape[2:].numel(), groups, channels // groups, tiling.splits, BLOCK_C=32,
    )  # fmt: skip
    if dx is not None:
        launch(group_norm_backward_kernel, grid, dx, dy, x, statistics, means, term_args, *sizes, **constants)
    if dconv_bias is not None or dweight is not None or dbias is not None:
        launch(
            group_norm_backward_params_kernel, (ceil_div(channels, 64),), sample_grads, dconv_bias, dweight, dbias,
            samples, channels, BLOCK_C=64,
        )  # fmt: skip
    return tuple(grads)
