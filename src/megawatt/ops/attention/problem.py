"""One attention call, in the terms that every backend takes.

Which keys a query sees is always an interval, [first, end), and neither bound ever falls from one query to the
next. For a dense call it is a band: query i sees [i + behind, i + ahead). Otherwise `spans` lists it for each
query. That one form covers causality, windows, padding, packed documents and caches, in memory linear in S.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.runtime.observer import count_gemm_flops

Window = int | tuple[int | None, int | None] | None

# Further than any sequence is long, and small enough to add to an int32 position.
UNBOUNDED = 1 << 30


class AttentionOptions(NamedTuple):
    scale: float
    # How far a query sees before and after the key that it is aligned with, which is the last for the last query.
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    softcap: float | None = None
    dropout: float = 0.0
    return_lse: bool = False
    deterministic: bool = False
    splits: int = 0  # of the keys, or 0 to choose

    def band(self, queries: int, keys: int) -> tuple[int, int]:
        """(behind, ahead)"""
        return keys - queries - self.left, keys - queries + self.right + 1


class Problem(NamedTuple):
    q: Tensor  # [B, H, Sq, D]
    k: Tensor  # [B, Hkv, Sk, D]
    v: Tensor  # [B, Hkv, Sk, Dv]
    options: AttentionOptions
    sinks: Tensor | None = None  # [H]
    bias: Tensor | None = None  # four dimensions that broadcast to [B, H, Sq, Sk]
    mask: Tensor | None = None  # the same
    # At most one of these two stands in for the band.
    spans: Tensor | None = None  # int32 [B or 1, 2, Sq]: first, end
    sequences: tuple[Tensor, Tensor] | None = None  # the offsets of queries and of keys; each has its own band
    # ALiBi adds -slope * |anchor - key's index|. Both broadcast to [B, H, Sq, 1].
    slopes: Tensor | None = None
    anchors: Tensor | None = None
    # int [B, pages of a sequence]. With it, k and v are pools of pages, [pages, Hkv, page size, D].
    pages: Tensor | None = None


class Operands(NamedTuple):
    """The tensors of a problem as a kernel gets them, in the order of their gradients."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    bias: Tensor | None
    mask: Tensor | None
    spans: Tensor | None
    slopes: Tensor | None
    anchors: Tensor | None
    pages: Tensor | None
    seed: Tensor | None

    @property
    def keys(self) -> int:
        return self.k.shape[2] * (1 if self.pages is None else self.pages.shape[1])

    def note_flops(self, options: AttentionOptions, backward: bool) -> None:
        """Of the pairs within each query's interval. The forward has two products, and the backward five."""
        (batch, heads, queries, width), keys, spans = self.q.shape, self.keys, self.spans
        each = 2 * heads * (width + self.v.shape[3]) * (2.5 if backward else 1)

        def count() -> float:
            band = (
                torch.arange(queries, device="cpu") + torch.tensor(options.band(queries, keys), device="cpu")[:, None]
            )
            bounds = (band[None] if spans is None else spans).clamp(0, keys).expand(batch, 2, -1)
            return each * int((bounds[:, 1] - bounds[:, 0]).clamp(min=0).sum())

        count_gemm_flops(count, self.q.dtype)


class SpanOptions(NamedTuple):
    queries: int
    keys: int
    left: int
    right: int


def reach(causal: bool, window: Any) -> tuple[int, int]:
    """(left, right) for the public options."""
    if window is None:
        left = right = UNBOUNDED
    elif _is_int(window) and window >= 1:
        left = right = min(window - 1, UNBOUNDED)
    elif isinstance(window, tuple | list) and len(window) == 2 and all(map(_is_side, window)):
        left, right = (UNBOUNDED if side is None or side == -1 else min(side, UNBOUNDED) for side in window)
    else:
        raise ValueError(f"window must be None, an int of at least 1, or (left, right) of at least -1, got {window!r}")
    return left, 0 if causal else right


def _is_int(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_side(value: Any) -> bool:
    return value is None or (_is_int(value) and value >= -1)
