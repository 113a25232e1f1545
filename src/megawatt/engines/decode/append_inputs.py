"""The inputs of a write into the pages, which its reference and its kernel share."""

from typing import NamedTuple

from torch import Tensor

from megawatt.ops.rope.options import RopeOptions


class PageSlots(NamedTuple):
    keys: Tensor  # a layer's pages
    values: Tensor
    positions: Tensor  # contiguous int64 [B, T]; negative for padding, which is not stored
    table: Tensor  # int32 [B, n]


class NewRope(NamedTuple):
    """The arguments of `rotate_heads` besides the keys, whose heads are as wide as the queries'."""

    q: Tensor
    cos: Tensor
    sin: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    options: RopeOptions
