"""A 1-D convolution with all that follows it, for few positions, where the time goes into reading the weights."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.conv.sm90 import launch_conv1d
from megawatt.ops.group_norm.kernel.launchers import group_norm_backward, group_norm_forward
from megawatt.ops.group_norm.kernel.tiles import load_affine, load_offset, term_arguments
from megawatt.ops.group_norm.op import GroupOptions
from megawatt.runtime.arithmetic import ceil_div, clamp, power_of_two
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.device import device_info, exact_dot_precision
from megawatt.runtime.launch import launch
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.runtime.observer import count_gemm_flops
from megawatt.runtime.semaphores import SEMAPHORE_COUNT
from megawatt.tiles.activations import activate

_LARGEST_GROUP = 4096  # elements, which one program finishes in its registers
_MOST_PARTIALS = 8192  # that it adds up at once
_COLUMNS, _DEPTH = 16, 64


@triton.jit
def _load_window(x, sample, depths, positions, geometry, TAPS: tl.constexpr, TRANSPOSED: tl.constexpr):
    """The input that each weight meets at each position, [BLOCK_K, BLOCK_L]. A depth counts channels, then taps."""
    depth, length, stride, padding = geometry
    if TRANSPOSED:
        spread = positions + padding - depths % TAPS
        at, hit = spread // stride, (spread >= 0) & (spread % stride == 0)
    else:
        at = positions * stride - padding + depths % TAPS
        hit = at >= 0
    ptrs = x[0] + sample * x[1] + (depths // TAPS).to(tl.int64) * x[2] + at.to(tl.int64) * x[3]
    return tl.load(ptrs, hit & (at < length) & (depths < depth), 0.0)


@triton.jit
def _load_after(after, sample, channels, positions, mask):
    return tl.load(after[0] + sample * after[1] + channels * after[2] + positions * after[3], mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["outputs", "length", "in_length", "stride", "padding", "height", "span"])
def conv1d_kernel(
    y_ptr, sums_ptr, statistics_ptr, partials_ptr, tickets_ptr, x, weight_ptr, terms, factor, term, eps,
    depth, outputs, length, in_length, stride, padding, height, span,
    TAPS: tl.constexpr, TRANSPOSED: tl.constexpr, NORM: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr, PATCH: tl.constexpr,
):  # fmt: skip
    """A patch of the output is `height` channels by `span` positions: under a norm, one group of one sample.

    Several programs share its tiles and their depth, so that the whole card reads weights. Each leaves a partial sum
    and takes a ticket. The one with the last ticket adds them up, in a fixed order, and finishes the patch.
    """
    patch, tile, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    down, along = tl.cdiv(outputs, height), tl.cdiv(length, span)
    sample, top, left = (patch // (down * along)).to(tl.int64), patch // along % down * height, patch % along * span
    rows = tile // tl.cdiv(span, BLOCK_L) * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    cols = tile % tl.cdiv(span, BLOCK_L) * BLOCK_L + tl.arange(0, BLOCK_L)[None, :]
    row_mask, own = (rows < height) & (top + rows < outputs), (top + rows).to(tl.int64)

    acc, steps = tl.zeros([BLOCK_C, BLOCK_L], tl.float32), tl.cdiv(depth, BLOCK_K)
    for step in range(split * steps // SPLITS, (split + 1) * steps // SPLITS):
        depths = step * BLOCK_K + tl.arange(0, BLOCK_K)
        if TRANSPOSED:
            offsets = ((depths // TAPS).to(tl.int64)[None, :] * outputs + own) * TAPS + (depths % TAPS)[None, :]
        else:
            offsets = own * depth + depths[None, :]
        weight = tl.load(weight_ptr + offsets, row_mask & (depths < depth)[None, :], 0.0)
        geometry = depth, in_length, stride, padding
        window = _load_window(x, sample, depths[:, None], left + cols, geometry, TAPS, TRANSPOSED)
        acc = tl.dot(weight, window, acc, input_precision=PRECISION)
    partials_ptr += patch.to(tl.int64) * SPLITS * PATCH
    tl.store(partials_ptr + split * PATCH + rows * span + cols, acc, row_mask & (cols < span))

    tl.debug_barrier()  # one thread takes the ticket, and so must release every thread's store
    if tl.atomic_add(tickets_ptr + patch, 1, sem="acq_rel") == tl.num_programs(1) * SPLITS - 1:
        tl.store(tickets_ptr + patch, 0)
        lanes = tl.arange(0, PATCH)
        channels, positions = (top + lanes // span).to(tl.int64), left + lanes % span
        mask = (lanes < height * span) & (channels < outputs) & (positions < length)
        places = (sample * outputs + channels) * length + positions
        ptrs = partials_ptr + tl.arange(0, SPLITS)[:, None] * PATCH + lanes[None, :]
        y = tl.sum(tl.load(ptrs, cache_modifier=".cg"), 0)  # past L1, which other multiprocessors do not update
        if sums_ptr is not None:
            tl.store(sums_ptr + places, y, mask)
        y = tl.where(mask, y + load_offset(terms, sample, channels, mask), 0.0)
        if NORM:
            scale, shift = load_affine(terms, sample, channels, mask)
            mean = tl.div_rn(tl.sum(y), (height * span).to(tl.float32))
            centered = tl.where(mask, y - mean, 0.0)
            rstd = tl.rsqrt(tl.sum(centered * centered) / (height * span) + tl.cast(eps, tl.float32))
            y = activate(centered * rstd * scale + shift, ACTIVATION, y_ptr.dtype.element_ty == tl.float32)[0]
            tl.store(statistics_ptr + 2 * patch, mean)
            tl.store(statistics_ptr + 2 * patch + 1, rstd)
        if len(factor) > 0:
            y *= _load_after(factor, sample, channels, positions, mask)
        if len(term) > 0:
            y += _load_after(term, sample, channels, positions, mask)
        tl.store(y_ptr + places, y.to(y_ptr.dtype.element_ty), mask)


def conv1d_forward(x: Tensor, weight: Tensor, *rest: Any) -> Tensors:
    """Returns the result, the convolution's own without its bias, and the statistics."""
    terms, after, (tickets, options) = rest[:-4], rest[-4:-2], rest[-2:]
    shape = x.shape[0], weight.shape[options.transposed], options.length
    count_gemm_flops(2 * shape[0] * weight.numel() * (x.shape[2] if options.transposed else shape[2]), x.dtype)
    if not options.groups or launches_skipped() or shape[1] // options.groups * shape[2] <= _LARGEST_GROUP:
        y = x.new_empty(shape, dtype=options.dtype)
        sums = x.new_empty(shape, dtype=torch.float32) if options.trains else None
        statistics = x.new_empty((shape[0], options.groups, 2), dtype=torch.float32)
        if options.on_hopper and not launches_skipped():
            launch_conv1d(y, sums, statistics, x, weight, (*terms, *after), options)
        elif not launches_skipped():
            _launch(y, sums, statistics, tickets, x, weight, terms, after, options)
        return y, sums, statistics
    sums = x.new_empty(shape, dtype=torch.float32)
    _launch(sums, None, None, tickets, x, weight, [None] * len(terms), (None, None), options._replace(groups=0))
    result: Any = group_norm_forward(sums, *terms, GroupOptions(*options[:4]))
    for change, operand in zip((result[0].mul_, result[0].add_), after, strict=True):
        if operand is not None:
            change(operand)
    return result[0], sums if options.trains else None, result[1]


def _launch(y: Tensor, sums: Any, statistics: Any, tickets: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> None:
    terms, after, options = rest
    (samples, outputs, length), taps, depth = y.shape, weight.shape[2], x.shape[1] * weight.shape[2]
    height, span = (outputs // options.groups, length) if options.groups else (32, _COLUMNS)
    tall, patch = clamp(power_of_two(height), 16, 32), power_of_two(height * span)
    patches = samples * ceil_div(outputs, height) * ceil_div(length, span)
    tiles = ceil_div(height, tall) * ceil_div(span, _COLUMNS)
    wanted = power_of_two(ceil_div(2 * device_info(x).sm_count, max(patches * tiles, 1)))
    splits = max(min(wanted, _MOST_PARTIALS // patch, power_of_two(depth // _DEPTH + 1) // 2, 16), 1)
    launch(
        conv1d_kernel, (patches, tiles, splits),
        y, sums, statistics, y.new_empty((patches, splits, patch), dtype=torch.float32),
        tickets if patches <= SEMAPHORE_COUNT else tickets.new_zeros(patches), (x, *x.stride()), weight.contiguous(),
        term_arguments(terms), *(() if each is None else (each, *each.stride()) for each in after), options.eps,
        depth, outputs, length, x.shape[2], options.stride, options.padding, height, span,
        TAPS=taps, TRANSPOSED=options.transposed, NORM=options.groups > 0, ACTIVATION=options.activation,
        PRECISION=exact_dot_precision(x.dtype), BLOCK_C=tall, BLOCK_L=_COLUMNS, BLOCK_K=_DEPTH, SPLITS=splits, PATCH=patch,
        num_warps=4, num_stages=4 if device_info(x).capability else 2,
    )  # fmt: skip


def conv1d_backward(dy: Tensor, x: Tensor, weight: Tensor, statistics: Tensor, sums: Tensor, *rest: Any) -> Tensors:
    """The convolution's own is cuDNN's."""
    terms, (needs, options) = rest[:-2], rest[-2:]
    wanted = any(needs[:2]), *needs[2 : 2 + len(terms)]
    dsums, *dterms = group_norm_backward(dy, statistics, sums, *terms, wanted, GroupOptions(*options[:4]))
    if dsums is None:
        return None, None, *dterms
    geometry: tuple[Any, ...] = [options.stride], [options.padding], [1], options.transposed, [0], 1
    grads = torch.ops.aten.convolution_backward(dsums.to(x.dtype), x, weight, None, *geometry, [*needs[:2], False])
    return *(grad.contiguous() if need else None for grad, need in zip(grads, needs[:2], strict=False)), *dterms
