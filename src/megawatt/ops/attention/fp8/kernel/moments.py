"""Estimates the means and the variances that FP8 attention smooths q, k and v with."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.attention.fp8.problem import LARGE_MEAN, SAMPLES, Moments, padded_head_dim
from megawatt.ops.attention.kernel.arguments import by_head
from megawatt.runtime.launch import launch
from megawatt.tiles.pdl import pdl_options, pdl_wait

_CHANNELS = 16  # of one program: 32 bytes of each row, which is one sector


@triton.jit
def sampled_rows(length, mask, batch, SAMPLES: tl.constexpr):
    """Returns the last visible row of each of SAMPLES equal spans, or -1 where a span has none."""
    span = tl.cdiv(length, SAMPLES)
    first = tl.arange(0, SAMPLES) * span
    if mask is None:
        return tl.where(first < length, tl.minimum(first + span, length) - 1, -1)
    else:
        mask_ptr, stride_mask = mask
        last = tl.full([SAMPLES], -1, tl.int32)
        for start in range(0, span, 32):
            offsets = start + tl.arange(0, 32)[None, :]
            rows = first[:, None] + offsets
            visible = tl.load(mask_ptr + batch * stride_mask + rows, (offsets < span) & (rows < length), other=0)
            last = tl.maximum(last, tl.max(tl.where(visible, rows, -1), 1))
        return last


@triton.jit
def store_moments(x, moments_ptr, index, heads, rows, D: tl.constexpr, MIN_MEAN: tl.constexpr, CHANNELS: tl.constexpr):
    """Stores the mean and the variance of some channels of one head, over the sampled `rows`.

    With MIN_MEAN, a mean of at most so many standard deviations becomes zero, and others round to the dtype of x.
    """
    x_ptr, stride_batch, stride_head, stride_row = x
    PADDED: tl.constexpr = 64 if D <= 64 else 128
    batch, head, cols = index // heads, index % heads, tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    counted = (rows >= 0)[:, None] & (cols < D)[None, :]
    x_ptr += batch * stride_batch + head * stride_head
    sample = tl.load(x_ptr + rows[:, None].to(tl.int64) * stride_row + cols[None, :], counted, other=0).to(tl.float32)
    counted &= tl.abs(sample) < float("inf")  # or one bad query would spoil all the others
    count = tl.maximum(tl.sum(counted.to(tl.float32), 0), 1)
    mean = tl.sum(tl.where(counted, sample, 0), 0) / count
    deviation = tl.where(counted, sample - mean[None, :], 0)
    variance = tl.sum(deviation * deviation, 0) / count
    if MIN_MEAN > 0:
        mean = tl.where(mean * mean > MIN_MEAN * MIN_MEAN * variance, mean, 0).to(x_ptr.dtype.element_ty).to(tl.float32)
    moments_ptr += index * 2 * PADDED + cols
    tl.store(moments_ptr, mean, cols < PADDED)
    tl.store(moments_ptr + PADDED, variance, cols < PADDED)


@triton.jit(do_not_specialize=["heads", "kv_heads", "q_count", "kv_count", "seqlen_q", "seqlen_k"])
def fp8_attention_moments_kernel(
    q_moments_ptr, k_moments_ptr, v_moments_ptr, key_ends_ptr, q, k, v, mask,
    heads, kv_heads, q_count, kv_count, seqlen_q, seqlen_k,
    D: tl.constexpr, DV: tl.constexpr, LARGE_MEAN: tl.constexpr, SAMPLES: tl.constexpr, CHANNELS: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """One program owns some channels of one head of q, k or v."""
    pdl_wait(USE_PDL)
    index = tl.program_id(0).to(tl.int64)
    if index < q_count:
        store_moments(q, q_moments_ptr, index, heads, sampled_rows(seqlen_q, None, 0, SAMPLES), D, 0, CHANNELS)
    else:
        kv_index = (index - q_count) % kv_count
        rows = sampled_rows(seqlen_k, mask, kv_index // kv_heads, SAMPLES)
        if index < q_count + kv_count:
            store_moments(k, k_moments_ptr, kv_index, kv_heads, rows, D, 0, CHANNELS)
        else:
            store_moments(v, v_moments_ptr, kv_index, kv_heads, rows, DV, LARGE_MEAN, CHANNELS)
            tl.store(key_ends_ptr + kv_index // kv_heads, tl.max(rows) + 1)


def estimate_moments(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Moments:
    sizes, counts = [padded_head_dim(x.shape[3]) for x in (q, k, v)], [x.shape[:2].numel() for x in (q, k, v)]
    tables = [q.new_empty((count, 2, size), dtype=torch.float32) for count, size in zip(counts, sizes, strict=True)]
    moments = Moments._make([*tables, q.new_empty(len(q), dtype=torch.int32)])
    launch(
        fp8_attention_moments_kernel, (sum(counts), max(sizes) // _CHANNELS), *moments, *map(by_head, (q, k, v)),
        by_batch(key_mask), q.shape[1], k.shape[1], *counts[:2], q.shape[2], k.shape[2],
        D=q.shape[3], DV=v.shape[3], LARGE_MEAN=LARGE_MEAN, SAMPLES=SAMPLES, CHANNELS=_CHANNELS, **pdl_options(q),
    )  # fmt: skip
    return moments


def by_batch(key_mask: Tensor | None) -> tuple[Tensor, int] | None:
    return None if key_mask is None else (key_mask, key_mask.stride(0))
