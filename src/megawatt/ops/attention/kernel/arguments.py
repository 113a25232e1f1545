"""Tensors as the attention kernels take and return them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.ops.attention.problem import AttentionOptions, Operands
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import dot_precision

# Every kernel's last run-time arguments. None is specialised on, so that a new length compiles nothing.
SIZES = ["heads", "group", "stride_spans", "queries", "keys", "behind", "ahead"]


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


def empty_in_layout_of(x: Tensor, width: int) -> Tensor:
    """[B, H, S, width], with the heads of a token together if they are in `x`."""
    batch, heads, length, _ = x.shape
    if x.stride(1) < x.stride(2):
        strides = (length * heads * width, width, heads * width, 1)
        return x.new_empty_strided((batch, heads, length, width), strides)
    return x.new_empty((batch, heads, length, width))


def addressable(x: Tensor) -> Tensor:
    """Kernels take contiguous rows, and offsets within one tile in 32 bits."""
    return x if (x.stride(3) == 1 or x.shape[3] == 1) and x.stride(2) < 1 << 22 else x.contiguous()


def by_head(x: Tensor | None) -> tuple[Any, ...] | None:
    """(ptr, stride_batch, stride_head, stride_row)"""
    return None if x is None else (x, *x.stride()[:3])


def broadcast(x: Tensor | None) -> tuple[Any, ...] | None:
    """(ptr, *strides), with a stride of 0 along each axis of size 1."""
    return (
        None if x is None else (x, *(step if size > 1 else 0 for step, size in zip(x.stride(), x.shape, strict=True)))
    )


def score_terms(operands: Operands, options: AttentionOptions) -> tuple[Any, ...]:
    """The fields of `Terms`."""
    bias, slopes, anchors = map(broadcast, (operands.bias, operands.slopes, operands.anchors))
    bias = None if bias is None else (*bias, operands.keys)
    return options.scale, options.softcap, bias, slopes, anchors, operands.seed, options.dropout


def sizes(operands: Operands, options: AttentionOptions, spans: Tensor | None) -> tuple[Any, ...]:
    """`spans`, of the queries or of the keys, and then SIZES."""
    (_, heads, queries, _), keys = operands.q.shape, operands.keys
    stride_spans = 2 * spans.shape[2] if spans is not None and spans.shape[0] > 1 else 0
    return spans, heads, heads // max(operands.k.shape[1], 1), stride_spans, queries, keys, *options.band(queries, keys)


def constants(operands: Operands, *others: Tensor) -> dict[str, Any]:
    q, k, v = operands[:3]
    strides = (stride for x in (q, k, v, *others) for stride in (*x.stride()[:3], x.shape[3]))
    return {
        "D": int(q.shape[3]),
        "DV": int(v.shape[3]),
        "ALIGN": 1 if any(stride % 8 for stride in strides) else 8,
        "PRECISION": dot_precision(q.dtype),
    }
