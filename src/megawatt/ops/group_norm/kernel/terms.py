"""Passes the optional per-channel tensors of `GroupNormTerms` to a kernel, and loads them there."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor


def term_arguments(terms: Sequence[Tensor | None]) -> tuple[tuple[Tensor, int, int] | tuple[()], ...]:
    """Returns the kernels' `terms`: for each tensor, (pointer, sample stride, channel stride), or () if it is None."""
    return tuple(() if t is None else (t, t.stride(0) if t.ndim == 2 else 0, t.stride(-1)) for t in terms)


@triton.jit
def load_term(term, sample, channels, mask, default):
    if len(term) > 0:
        ptr, stride_sample, stride_channel = term
        return tl.load(ptr + sample * stride_sample + channels * stride_channel, mask, 0.0).to(tl.float32)
    else:
        return tl.full(channels.shape, default, tl.float32)


@triton.jit
def load_input_bias(terms, sample, channels, mask):
    """Returns what is added to x before the norm. It is constant along a channel, so it only moves that mean."""
    conv_bias, embedding, _weight, _bias, _scale, _shift = terms
    return load_term(conv_bias, sample, channels, mask, 0.0) + load_term(embedding, sample, channels, mask, 0.0)


@triton.jit
def load_affine(terms, sample, channels, mask):
    """Returns (gamma, beta), which fold (x_hat * weight + bias) * scale + shift into x_hat * gamma + beta."""
    _conv_bias, _embedding, weight, bias, scale, shift = terms
    scales = load_term(scale, sample, channels, mask, 1.0)
    beta = load_term(bias, sample, channels, mask, 0.0) * scales + load_term(shift, sample, channels, mask, 0.0)
    return load_term(weight, sample, channels, mask, 1.0) * scales, beta
