"""What the backends of FP8 attention share: the calls that they take, their constants and their operands."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.ops.attention.problem import UNBOUNDED, AttentionProblem
from megawatt.runtime import private
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.autograd import needs_gradient

BLOCK = 128  # keys that share a scale for k
STEP = 256  # keys that share a scale for v and a row maximum, and are summed on the tensor cores
SAMPLES = 256  # tokens from which a head's means and variances are estimated
MAX_HEAD_DIM = 128
# A channel of v loses its mean only if that exceeds this many standard deviations. Otherwise an attention sink, whose
# value is near zero, would gain a rounding error: on SmolLM2, the worst layer errs by 2.8% with 4 and by 5.6% with 2.
LARGE_MEAN = 4
# The e4m3 code of a step's largest probability: 448. Its mantissa is the one at which reading a code as a logarithm
# errs by its mean, so a probability that dominates its row is not biased against the others.
TOP_CODE = 126
SCORE_UNIT = 128  # scores are in base 2 and divided by this, so that they cannot overflow in fp16
# One arbitrary bit for each channel, which says whether it changes its sign before the Hadamard rotation.
SIGNS = (0x6A09E667, 0x3C6EF372, 0x510E527F, 0x1F83D9AB)


class Fp8Options(NamedTuple):
    scale: float
    causal: bool

    @property
    def score_scale(self) -> float:
        return self.scale * math.log2(math.e) / SCORE_UNIT


class Moments(NamedTuple):
    """The mean and then the variance of each channel of q, k and v."""

    q: Tensor  # [B * H, 2, D]
    k: Tensor  # [B * Hkv, 2, D]
    v: Tensor  # [B * Hkv, 2, Dv]
    key_ends: Tensor  # int32 [B]: the number of keys up to the last that is visible


class QuantizedHeads(NamedTuple):
    """q, k and v in 8 bits. The keys are padded to whole steps, and head sizes to 64 or 128.

    The rows of `k` and `v` are permuted, so that a thread of an MMA holds neighbouring keys and channels: see
    `fragment_order`.
    """

    q: Tensor  # int8 [B * H, Sq, D]
    q_scales: Tensor  # [B * H, Sq], with `score_scale`
    k: Tensor  # int8 [B * Hkv, Sk, D]
    v: Tensor  # e4m3 [B * Hkv, blocks, Dv, BLOCK]
    # [B * H, blocks, BLOCK + 4]: each key's score against the mean query, or -inf if it is hidden; then the scale
    # of k, and in a step's first block that of v.
    key_terms: Tensor
    v_moments: Tensor  # [B * Hkv, 2, Dv]
    key_ends: Tensor  # int32 [B]

    @classmethod
    def empty(cls, moments: Moments, seqlen_q: int, seqlen_k: int) -> "QuantizedHeads":
        (count, _, size), (kv_count, _, size_v) = moments.q.shape, moments.v.shape
        new, blocks = moments.q.new_empty, ceil_div(seqlen_k, STEP) * STEP // BLOCK
        return cls(
            new((count, seqlen_q, size), dtype=torch.int8),
            new((count, seqlen_q)),
            new((kv_count, blocks * BLOCK, size), dtype=torch.int8),
            new((kv_count, blocks, size_v, BLOCK), dtype=torch.float8_e4m3fn),
            new((count, blocks, BLOCK + 4)),
            moments.v,
            moments.key_ends,
        )


def why_no_fp8(problem: AttentionProblem) -> str | None:
    """Returns the reason that the problem stays in its own dtype on every backend, if there is one."""
    (q, k, v, options), mask = problem[:4], problem.mask
    if needs_gradient(q, k, v) or private.in_forward_ad():
        return "it has no backward"
    if q.dtype == torch.float64 or q.numel() == 0 or k.numel() == 0:
        return "it takes no float64 and no empty tensor"
    if max(q.shape[-1], v.shape[-1]) > MAX_HEAD_DIM:
        return f"it takes head sizes up to {MAX_HEAD_DIM}"
    others = (*problem._replace(mask=None)[4:], options.softcap)
    windowed = options.left < k.shape[-2] - 1 or options.right not in (0, UNBOUNDED)
    if any(x is not None for x in others) or windowed or options.dropout or options.return_lse:
        return "it takes no option but causal, scale and a mask of keys"
    if mask is not None and any(mask.ndim >= axis and mask.shape[-axis] > 1 and mask.stride(-axis) for axis in (2, 3)):
        return "it takes a mask only if that is the same for all heads and queries"
    return None


def fp8_arguments(problem: AttentionProblem) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Fp8Options]:
    """Returns q, k, v, a mask of keys [B, Sk] with contiguous rows, and the options."""
    (q, k, v, options), mask = problem[:4], problem.mask
    if mask is not None:
        row = mask[(None,) * (q.ndim - mask.ndim)][..., 0, 0, :]
        mask = row.expand(*row.shape[:-1], k.shape[-2]).contiguous().expand(*k.shape[:-3], -1)
    return q, k, v, mask, Fp8Options(options.scale, options.right == 0)


def padded_head_dim(head_dim: int) -> int:
    return 64 if head_dim <= 64 else 128


def visible_pairs(seqlen_q: int, seqlen_k: int, causal: bool) -> int:
    seeing = min(seqlen_q, seqlen_k)  # the causal queries that see any key
    return seeing * seqlen_k - seeing * (seeing - 1) // 2 if causal else seqlen_q * seqlen_k
