"""FP8 attention in plain PyTorch, with its roundings. It builds the whole score matrix.

1. The means of q and k are taken out, and that of v where it is large. This changes no result: the softmax ignores
   q · mean(k), mean(q) · k returns as an exact bias on each key, and mean(v) is added to the output. So estimates from
   a sample of the tokens will do.
2. Each channel of q is scaled up and that of k down, or the reverse, to equal variances (SmoothQuant), and both are
   rotated by a Hadamard matrix (FlashAttention-3). Their products stay the same, and no channel stands out.
3. q is rounded to int8 with a scale for each row, k to int8 for each BLOCK of keys, and v to e4m3 for each STEP.
4. The probabilities of a step are relative to its own maximum, so that a peak elsewhere does not make them underflow.
   The bits of a float are nearly its logarithm (Schraudolph, 1999), so a score is rounded straight to an e4m3 code,
   with no exponential. That errs by 3.1% where exact rounding errs by 2.6%.
5. The steps are summed in fp32, and divided by the sum of the same rounded probabilities.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.attention.fp8.problem import (
    BLOCK,
    LARGE_MEAN,
    SAMPLES,
    SCORE_UNIT,
    SIGNS,
    STEP,
    TOP_CODE,
    Fp8Options,
    padded_head_dim,
)
from megawatt.runtime.arithmetic import ceil_div


def attention(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, options: Fp8Options) -> Tensor:
    """Returns attention for q [..., H, Sq, D], k [..., Hkv, Sk, D], v [..., Hkv, Sk, Dv] and a bool mask [..., Sk]."""
    with torch.autocast(q.device.type, enabled=False):
        grouped = q.float().unflatten(-3, (k.shape[-3], -1))
        visible = k.new_ones(k.shape[-2], dtype=torch.bool) if key_mask is None else key_mask
        scores = _scores(grouped, k.float().unsqueeze(-3), visible, options)
        return _weighted_mean(scores, v.unsqueeze(-3), visible).flatten(-4, -3).to(q.dtype)


def _scores(q: Tensor, k: Tensor, visible: Tensor, options: Fp8Options) -> Tensor:
    """Returns the scores in base 2, [..., Hkv, H / Hkv, Sq, Sk padded to whole steps]."""
    (seqlen_q, head_dim), seqlen_k = q.shape[-2:], k.shape[-2]
    q_mean, q_variance = _moments(q, visible.new_ones(seqlen_q))
    k_mean, k_variance = _moments(k, visible)
    balance = (_floored(k_variance) / _floored(q_variance.mean(-3, keepdim=True))) ** 0.25
    rotation, k = _rotation(padded_head_dim(head_dim), q.device)[:head_dim], _centred_blocks(k, k_mean, visible, BLOCK)
    rounded_q = _through_int8((q - q_mean) * balance @ rotation, (-1,))
    rounded_k = _through_int8(k / balance[..., None, :] @ rotation, (-2, -1)).flatten(-3, -2)
    scores = (rounded_q @ rounded_k.mT + q_mean @ k.flatten(-3, -2).mT) * options.score_scale
    allowed = F.pad(visible, (0, -seqlen_k % STEP))[..., None, None, None, :]
    if options.causal:
        allowed = allowed & allowed.new_ones(scores.shape[-2:]).tril(seqlen_k - seqlen_q)
    return (scores.half().float() * SCORE_UNIT).masked_fill(~allowed, -torch.inf)


def _weighted_mean(scores: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    v_mean, variance = _moments(v.float(), visible)
    v_mean = torch.where(v_mean.square() > LARGE_MEAN**2 * variance, v_mean, 0).to(v.dtype).float()
    v = _centred_blocks(v, v_mean, visible, STEP)
    v_scales = (v.abs().amax((-2, -1), keepdim=True) / 448).clamp(min=1e-30)
    rounded_v = ((v / v_scales).to(torch.float8_e4m3fn).float() * v_scales).flatten(-3, -2)
    scores = scores.unflatten(-1, (-1, STEP))
    step_max = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
    codes = (8 * (scores - step_max) + TOP_CODE).round().clamp(min=0).nan_to_num(TOP_CODE + 1)  # e4m3's NaN
    weights = torch.exp2(step_max - step_max.amax(-2, keepdim=True))
    probs = (codes.to(torch.uint8).view(torch.float8_e4m3fn).float() * weights).flatten(-2)
    sums = probs.sum(-1, keepdim=True)
    return torch.where(sums == 0, 0, probs @ rounded_v / sums + v_mean)


def _moments(x: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each channel's mean and variance over the last visible token of each of up to SAMPLES equal spans."""
    length = x.shape[-2]
    span = ceil_div(length, SAMPLES)
    rows = torch.where(visible, torch.arange(length, device=x.device), -1)
    rows = F.pad(rows, (0, -length % span), value=-1).unflatten(-1, (-1, span)).amax(-1)
    rows = rows[..., None, None, :, None].expand(*x.shape[:-2], -1, x.shape[-1])
    sample = x.gather(-2, rows.clamp(min=0))
    counted = (rows >= 0) & sample.isfinite()
    count = counted.sum(-2, keepdim=True).clamp(min=1)
    mean = torch.where(counted, sample, 0).sum(-2, keepdim=True) / count
    return mean, torch.where(counted, sample - mean, 0).square().sum(-2, keepdim=True) / count


def _floored(variance: Tensor) -> Tensor:
    """Returns the variances relative to their largest, with a floor for channels that are constant in the sample."""
    return variance / variance.amax(-1, keepdim=True).clamp(min=1e-30) + 1e-6


def _rotation(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < size:
        matrix = torch.cat((torch.cat((matrix, matrix), 1), torch.cat((matrix, -matrix), 1)))
    words = torch.cat([torch.full((32,), word, device=device) for word in SIGNS])  # a CUDA graph allows no copy
    signs = 1 - 2 * (words[:size] >> torch.arange(size, device=device) % 32 & 1)
    return signs[:, None] * matrix / math.sqrt(size)


def _centred_blocks(x: Tensor, mean: Tensor, visible: Tensor, size: int) -> Tensor:
    """Returns x - mean as [..., blocks, size, D], with zeros for hidden keys."""
    x = torch.where(visible[..., None, None, :, None], x - mean, 0)
    return torch.unflatten(F.pad(x, (0, 0, 0, -x.shape[-2] % STEP)), -2, (-1, size))


def _through_int8(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    scales = (x.abs().amax(axes, keepdim=True) / 127).clamp(min=1e-30)
    return torch.round(x / scales) * scales
