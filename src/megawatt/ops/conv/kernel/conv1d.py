"""A conv1d fused with GroupNorm and its activation, for few positions, where reading the weights takes the time."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.conv.options import Conv1dOptions
from megawatt.ops.conv.sm90 import launch_conv1d_sm90
from megawatt.ops.group_norm.kernel.launchers import group_norm_backward, group_norm_forward
from megawatt.ops.group_norm.kernel.terms import load_affine, load_input_bias, term_arguments
from megawatt.runtime.arithmetic import ceil_div, clamp, next_power_of_two
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import device_info, exact_dot_precision
from megawatt.runtime.launch import launch
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.runtime.observer import count_gemm_flops
from megawatt.runtime.semaphores import SEMAPHORE_COUNT
from megawatt.tiles.activations import activate

_MAX_GROUP = 4096  # elements that one program normalises in its registers
_MAX_PARTIALS = 8192  # partial sums that it adds up at once
_BLOCK_L, _BLOCK_K = 16, 64


@triton.jit
def _load_im2col(x, sample, ks, positions, geometry, TAPS: tl.constexpr, TRANSPOSED: tl.constexpr):
    """Gathers a tile [BLOCK_K, BLOCK_L] of x's im2col matrix, whose row k is channel k // TAPS at tap k % TAPS."""
    x_ptr, stride_sample, stride_channel, stride_position = x
    K, in_length, stride, padding = geometry
    if TRANSPOSED:
        dilated = positions + padding - ks % TAPS
        source, valid = dilated // stride, (dilated >= 0) & (dilated % stride == 0)
    else:
        source = positions * stride - padding + ks % TAPS
        valid = source >= 0
    ptrs = x_ptr + sample * stride_sample + (ks // TAPS).to(tl.int64) * stride_channel
    ptrs += source.to(tl.int64) * stride_position
    return tl.load(ptrs, valid & (source < in_length) & (ks < K), 0.0)


@triton.jit
def _load_strided(tensor, sample, channels, positions, mask):
    ptr, stride_sample, stride_channel, stride_position = tensor
    ptrs = ptr + sample * stride_sample + channels * stride_channel + positions * stride_position
    return tl.load(ptrs, mask, 0.0).to(tl.float32)


@triton.jit(
    do_not_specialize=["out_channels", "length", "in_length", "stride", "padding", "patch_channels", "patch_length"]
)
def conv1d_kernel(
    y_ptr, conv_out_ptr, statistics_ptr, partials_ptr, semaphores_ptr, x, weight_ptr, terms, post_scale, post_add, eps,
    K, out_channels, length, in_length, stride, padding, patch_channels, patch_length,
    TAPS: tl.constexpr, TRANSPOSED: tl.constexpr, NORM: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr, PATCH: tl.constexpr,
):  # fmt: skip
    """A program owns one split of K for one tile of a patch, in a split-K implicit GEMM with K = in_channels * TAPS.

    A patch of the output is [patch_channels, patch_length]: under a norm, one group of one sample. Splitting K makes
    every SM read weights. Each program stores its partial sums and increments the patch's semaphore. The last to
    arrive adds them up in a fixed order, and runs the epilogue for the whole patch in registers.
    """
    patch, tile, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    c_patches, l_patches = tl.cdiv(out_channels, patch_channels), tl.cdiv(length, patch_length)
    sample = (patch // (c_patches * l_patches)).to(tl.int64)
    first_channel, first_position = patch // l_patches % c_patches * patch_channels, patch % l_patches * patch_length
    rows = tile // tl.cdiv(patch_length, BLOCK_L) * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    cols = tile % tl.cdiv(patch_length, BLOCK_L) * BLOCK_L + tl.arange(0, BLOCK_L)[None, :]
    row_mask = (rows < patch_channels) & (first_channel + rows < out_channels)
    filters = (first_channel + rows).to(tl.int64)

    acc, k_tiles = tl.zeros([BLOCK_C, BLOCK_L], tl.float32), tl.cdiv(K, BLOCK_K)
    for k_tile in range(split * k_tiles // SPLITS, (split + 1) * k_tiles // SPLITS):
        ks = k_tile * BLOCK_K + tl.arange(0, BLOCK_K)
        if TRANSPOSED:
            offsets = ((ks // TAPS).to(tl.int64)[None, :] * out_channels + filters) * TAPS + (ks % TAPS)[None, :]
        else:
            offsets = filters * K + ks[None, :]
        weight = tl.load(weight_ptr + offsets, row_mask & (ks < K)[None, :], 0.0)
        geometry = K, in_length, stride, padding
        x_tile = _load_im2col(x, sample, ks[:, None], first_position + cols, geometry, TAPS, TRANSPOSED)
        # [BLOCK_C, BLOCK_K] @ [BLOCK_K, BLOCK_L] -> [BLOCK_C, BLOCK_L]
        acc = tl.dot(weight, x_tile, acc, input_precision=PRECISION)
    partials_ptr += patch.to(tl.int64) * SPLITS * PATCH
    tl.store(partials_ptr + split * PATCH + rows * patch_length + cols, acc, row_mask & (cols < patch_length))

    tl.debug_barrier()  # one thread increments the semaphore, and so must release every thread's store
    if tl.atomic_add(semaphores_ptr + patch, 1, sem="acq_rel") == tl.num_programs(1) * SPLITS - 1:
        tl.store(semaphores_ptr + patch, 0)
        elements = tl.arange(0, PATCH)
        channels = (first_channel + elements // patch_length).to(tl.int64)
        positions = first_position + elements % patch_length
        mask = (elements < patch_channels * patch_length) & (channels < out_channels) & (positions < length)
        y_offsets = (sample * out_channels + channels) * length + positions
        ptrs = partials_ptr + tl.arange(0, SPLITS)[:, None] * PATCH + elements[None, :]
        y = tl.sum(tl.load(ptrs, cache_modifier=".cg"), 0)  # bypasses L1, which other SMs' stores do not update
        if conv_out_ptr is not None:
            tl.store(conv_out_ptr + y_offsets, y, mask)
        y = tl.where(mask, y + load_input_bias(terms, sample, channels, mask), 0.0)
        if NORM:
            gamma, beta = load_affine(terms, sample, channels, mask)
            mean = tl.div_rn(tl.sum(y), (patch_channels * patch_length).to(tl.float32))
            centered = tl.where(mask, y - mean, 0.0)
            rstd = tl.rsqrt(tl.sum(centered * centered) / (patch_channels * patch_length) + tl.cast(eps, tl.float32))
            y, _ = activate(centered * rstd * gamma + beta, ACTIVATION, y_ptr.dtype.element_ty == tl.float32)
            tl.store(statistics_ptr + 2 * patch, mean)
            tl.store(statistics_ptr + 2 * patch + 1, rstd)
        if len(post_scale) > 0:
            y *= _load_strided(post_scale, sample, channels, positions, mask)
        if len(post_add) > 0:
            y += _load_strided(post_add, sample, channels, positions, mask)
        tl.store(y_ptr + y_offsets, y.to(y_ptr.dtype.element_ty), mask)


def _launch(
    y: Tensor,
    conv_out: Tensor | None,
    statistics: Tensor | None,
    semaphores: Tensor,
    x: Tensor,
    weight: Tensor,
    terms: Sequence[Tensor | None],
    post_ops: Tensors,
    options: Conv1dOptions,
) -> None:
    (samples, out_channels, length), taps, K = y.shape, weight.shape[2], x.shape[1] * weight.shape[2]
    patch_channels, patch_length = (out_channels // options.groups, length) if options.groups else (32, _BLOCK_L)
    block_c, patch = clamp(next_power_of_two(patch_channels), 16, 32), next_power_of_two(patch_channels * patch_length)
    patches = samples * ceil_div(out_channels, patch_channels) * ceil_div(length, patch_length)
    tiles = ceil_div(patch_channels, block_c) * ceil_div(patch_length, _BLOCK_L)
    target_splits = next_power_of_two(ceil_div(2 * device_info(x).sm_count, max(patches * tiles, 1)))
    splits = max(min(target_splits, _MAX_PARTIALS // patch, next_power_of_two(K // _BLOCK_K + 1) // 2, 16), 1)
    launch(
        conv1d_kernel, (patches, tiles, splits),
        y, conv_out, statistics, y.new_empty((patches, splits, patch), dtype=torch.float32),
        semaphores if patches <= SEMAPHORE_COUNT else semaphores.new_zeros(patches),
        (x, *x.stride()), weight.contiguous(), term_arguments(terms),
        *(() if each is None else (each, *each.stride()) for each in post_ops), options.eps,
        K, out_channels, length, x.shape[2], options.stride, options.padding, patch_channels, patch_length,
        TAPS=taps, TRANSPOSED=options.transposed, NORM=options.groups > 0, ACTIVATION=options.activation,
        PRECISION=exact_dot_precision(x.dtype), BLOCK_C=block_c, BLOCK_L=_BLOCK_L, BLOCK_K=_BLOCK_K,
        SPLITS=splits, PATCH=patch, num_warps=4, num_stages=4 if device_info(x).capability else 2,
    )  # fmt: skip


def conv1d_forward(x: Tensor, weight: Tensor, *rest: Any) -> Tensors:
    """Returns y, the convolution's fp32 output before its bias (if training), and the norm's statistics."""
    *terms, post_scale, post_add, semaphores, options = rest
    shape = samples, out_channels, length = x.shape[0], weight.shape[options.transposed], options.length
    count_gemm_flops(2 * samples * weight.numel() * (x.shape[2] if options.transposed else length), x.dtype)
    if not options.groups or launches_skipped.value or out_channels // options.groups * length <= _MAX_GROUP:
        y = x.new_empty(shape, dtype=options.dtype)
        conv_out = x.new_empty(shape, dtype=torch.float32) if options.training else None
        statistics = x.new_empty((samples, options.groups, 2), dtype=torch.float32)
        if options.on_hopper and not launches_skipped.value:
            launch_conv1d_sm90(y, conv_out, statistics, x, weight, (*terms, post_scale, post_add), options)
        elif not launches_skipped.value:
            _launch(y, conv_out, statistics, semaphores, x, weight, terms, (post_scale, post_add), options)
        return y, conv_out, statistics

    # The group does not fit in one program, so the norm runs as its own kernels.
    conv_out = x.new_empty(shape, dtype=torch.float32)
    _launch(conv_out, None, None, semaphores, x, weight, [None] * len(terms), (None, None), options._replace(groups=0))
    y, statistics = group_norm_forward(conv_out, *terms, options.norm_options())
    if post_scale is not None:
        y.mul_(post_scale)
    if post_add is not None:
        y.add_(post_add)
    return y, conv_out if options.training else None, statistics


def conv1d_backward(dy: Tensor, x: Tensor, weight: Tensor, statistics: Tensor, conv_out: Tensor, *rest: Any) -> Tensors:
    """Runs GroupNorm's backward kernels, and then PyTorch's backward of the convolution."""
    *terms, (needs_dx, needs_dweight, *needs_others), options = rest
    norm_needs = needs_dx or needs_dweight, *needs_others[: len(terms)]
    dconv_out, *dterms = group_norm_backward(dy, statistics, conv_out, *terms, norm_needs, options.norm_options())
    if dconv_out is None:
        return None, None, *dterms
    # The stride, padding, dilation, transposed, output_padding and groups.
    geometry: tuple[Any, ...] = [options.stride], [options.padding], [1], options.transposed, [0], 1
    dx, dweight, _ = torch.ops.aten.convolution_backward(
        dconv_out.to(x.dtype), x, weight, None, *geometry, [needs_dx, needs_dweight, False]
    )
    return dx.contiguous() if needs_dx else None, dweight.contiguous() if needs_dweight else None, *dterms
