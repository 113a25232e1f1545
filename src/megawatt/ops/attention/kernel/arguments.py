"""The arguments and the results of the attention kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.ops.attention.problem import AttentionOptions, Operands
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import dot_precision

TensorArg = tuple[Tensor | int, ...]  # a pointer and its strides, as one kernel argument

# Every kernel's last run-time arguments. None is specialised on, so that a new length compiles nothing.
SIZES = ["heads", "group_size", "stride_spans", "seqlen_q", "seqlen_k", "first_offset", "end_offset"]


class AttentionResults(NamedTuple):
    out: Tensor
    lse: Tensor | None
    statistics: Tensor  # the base-2 lse for the backward, [B, H, 1 or 2, Sq padded to 16]

    @classmethod
    def empty(cls, operands: Operands, options: AttentionOptions) -> "AttentionResults":
        q = operands.q
        planes, length = 1 if operands.bias is None else 2, ceil_div(q.shape[2], 16) * 16
        return cls(
            empty_in_layout_of(q, operands.v.shape[3]),
            q.new_empty(q.shape[:3], dtype=torch.float32) if options.return_lse else None,
            q.new_empty((*q.shape[:2], planes, length), dtype=torch.float32),
        )


def empty_in_layout_of(x: Tensor, head_dim: int) -> Tensor:
    """Allocates [B, H, S, head_dim], stored token-major if `x` is."""
    batch, heads, length, _ = x.shape
    if x.stride(1) < x.stride(2):
        strides = (length * heads * head_dim, head_dim, heads * head_dim, 1)
        return x.new_empty_strided((batch, heads, length, head_dim), strides)
    return x.new_empty((batch, heads, length, head_dim))


def addressable(x: Tensor) -> Tensor:
    """Returns `x`, or a copy unless its rows are contiguous and the offsets within a tile fit in 32 bits."""
    return x if (x.stride(3) == 1 or x.shape[3] == 1) and x.stride(2) < 1 << 22 else x.contiguous()


def by_head(x: Tensor | None) -> TensorArg | None:
    """Returns (ptr, stride_batch, stride_head, stride_row)."""
    return None if x is None else (x, *x.stride()[:3])


def broadcast(x: Tensor | None) -> TensorArg | None:
    """Returns (ptr, *strides), with a stride of 0 along each axis of size 1."""
    return (
        None
        if x is None
        else (x, *(stride if size > 1 else 0 for stride, size in zip(x.stride(), x.shape, strict=True)))
    )


def score_terms(operands: Operands, options: AttentionOptions) -> tuple[TensorArg | Tensor | float | None, ...]:
    """Returns the fields of `ScoreTerms`, as kernel arguments."""
    bias, slopes, q_positions = map(broadcast, (operands.bias, operands.slopes, operands.q_positions))
    bias = None if bias is None else (*bias, operands.seqlen_k)
    return options.scale, options.softcap, bias, slopes, q_positions, operands.seed, options.dropout


def sizes(operands: Operands, options: AttentionOptions, spans: Tensor | None) -> tuple[Tensor | int | None, ...]:
    """Returns `spans`, which are the queries' or the keys', and then the arguments named in SIZES."""
    (_, heads, seqlen_q, _), seqlen_k = operands.q.shape, operands.seqlen_k
    stride_spans = 2 * spans.shape[2] if spans is not None and spans.shape[0] > 1 else 0
    return (
        spans,
        heads,
        heads // max(operands.k.shape[1], 1),
        stride_spans,
        seqlen_q,
        seqlen_k,
        *options.band(seqlen_q, seqlen_k),
    )


def constants(operands: Operands, *others: Tensor) -> dict[str, int | str | None]:
    q, k, v = operands[:3]
    strides = (stride for x in (q, k, v, *others) for stride in (*x.stride()[:3], x.shape[3]))
    return {
        "D": int(q.shape[3]),
        "DV": int(v.shape[3]),
        "ALIGN": 1 if any(stride % 8 for stride in strides) else 8,
        "PRECISION": dot_precision(q.dtype),
    }
