"""Attention against a cache of keys and values, whose lengths live on the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.ops.attention.backends import solve
from megawatt.ops.attention.op import check_options
from megawatt.ops.attention.problem import UNBOUNDED, AttentionOptions, Problem
from megawatt.ops.precision import widened
from megawatt.runtime import private
from megawatt.runtime.autograd import needs_gradient
from megawatt.runtime.device import why_no_kernel
from megawatt.runtime.forcing import forced_backend

OUT_OF_RANGE = "cache_seqlens, cache_leftpad and the indices of pages must stay within the cache and the rotary tables"


class KVCacheView(NamedTuple):
    k: Tensor  # [B, capacity, Hkv, D], or with a table [pages, page size, Hkv, D]
    v: Tensor
    lengths: Tensor | int  # [B], before anything is appended
    starts: Tensor | None = None  # [B]: where each sequence begins, after its padding
    table: Tensor | None = None  # [B, pages of a sequence]

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])


class NewTokens(NamedTuple):
    """What a call appends. With the tables, the queries and these keys are first rotated."""

    k: Tensor  # [B, S, Hkv, D]
    v: Tensor
    cos: Tensor | None = None  # [positions, rotated dimensions / 2]
    sin: Tensor | None = None
    interleaved: bool = True


def attend(
    q: Tensor,
    cache: KVCacheView,
    fresh: NewTokens | None = None,
    slopes: Tensor | None = None,
    splits: int = 0,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Appends in place, and returns the output and the lse. q and the output are [B, Sq, H, D]."""
    checked = check_options(q, **options)._replace(splits=splits)
    tensors = [x for x in (q, slopes, *cache, *(fresh or ())) if isinstance(x, Tensor)]
    # The compiler fuses the plain form, and then knows of its writes.
    plain = torch.compiler.is_compiling() or forced_backend("attention_varlen") == "reference"
    with torch.no_grad():
        if q.is_cpu and not torch.compiler.is_compiling() and not _in_range(q, cache, fresh, checked):
            raise ValueError(OUT_OF_RANGE)
        if plain or why_no_kernel(*tensors) is not None:
            rotated, spans, anchors = _prepare(q, cache, fresh, checked)
        else:
            from megawatt.ops.attention.kernel.append import prepare

            rotated, spans, anchors = prepare(q, cache, fresh, checked)
        problem = Problem(
            rotated.transpose(1, 2), cache.k.transpose(1, 2), cache.v.transpose(1, 2), checked, spans=spans,
            slopes=slopes, anchors=None if slopes is None else anchors[:, None, :, None], pages=cache.table,
        )  # fmt: skip
        out, lse = solve(problem)
        out = out.transpose(1, 2).contiguous()
    if needs_gradient(*tensors) and not torch.compiler.is_compiling():
        out = _NoBackward.apply(out, *(x for x in tensors if x.requires_grad))  # type: ignore[no-untyped-call]
    return out, lse


class _NoBackward(torch.autograd.Function):
    """Generating without `no_grad` works, and training cannot lose a gradient in silence."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *_: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise RuntimeError("attention against a cache has no backward; train with flash_attn_func")


def queries_advance(options: AttentionOptions) -> bool:
    """Whether each query is rotated to a position of its own. In full attention all take the first new one."""
    return options.left < UNBOUNDED or options.right < UNBOUNDED


def _bounds(q: Tensor, cache: KVCacheView, fresh: NewTokens | None) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence starts, where it ended, and where it ends now; each [B, 1]."""
    zeros = q.new_zeros(len(q), dtype=torch.int64)
    starts, lengths = zeros + (0 if cache.starts is None else cache.starts), zeros + cache.lengths
    return starts[:, None], lengths[:, None], lengths[:, None] + (0 if fresh is None else fresh.k.shape[1])


def _in_range(q: Tensor, cache: KVCacheView, fresh: NewTokens | None, options: AttentionOptions) -> Tensor:
    starts, lengths, ends = _bounds(q, cache, fresh)
    valid = (starts >= 0) & (starts <= lengths) & (ends <= cache.capacity)
    if fresh is not None and fresh.cos is not None:
        valid &= torch.maximum(ends, lengths + (q.shape[1] if queries_advance(options) else 1)) <= len(fresh.cos)
    if cache.table is not None:
        openings = torch.arange(cache.table.shape[1], device=q.device) * cache.k.shape[1]
        unused = (openings >= ends) | (openings + cache.k.shape[1] <= starts)
        valid &= (unused | ((cache.table >= 0) & (cache.table < len(cache.k)))).all(1, keepdim=True)
    return valid.all()


def _prepare(
    q: Tensor, cache: KVCacheView, fresh: NewTokens | None, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """The reference of the appending kernel: the rotated queries, their spans, and the keys that they align with."""
    private.assert_async(_in_range(q, cache, fresh, options), OUT_OF_RANGE)
    starts, lengths, ends = _bounds(q, cache, fresh)
    rows = torch.arange(q.shape[1], device=q.device)
    if fresh is not None:
        positions, size = lengths + torch.arange(fresh.k.shape[1], device=q.device), cache.k.shape[1]
        own = torch.arange(len(q), device=q.device)[:, None]
        pages = own if cache.table is None else cache.table.gather(1, positions // size)
        cache.k[pages, positions % size] = _rotated(fresh.k, positions, fresh)
        cache.v[pages, positions % size] = fresh.v
        q = _rotated(q, lengths + rows * queries_advance(options), fresh)
    anchors = rows + ends - q.shape[1]
    spans = torch.stack((anchors - options.left, anchors + options.right + 1), 1).clamp(starts[:, None], ends[:, None])
    return q, spans.int(), anchors


def _rotated(x: Tensor, positions: Tensor, fresh: NewTokens) -> Tensor:
    if fresh.cos is None or fresh.sin is None:
        return x
    pairs = fresh.cos.shape[1]
    cos, sin = (widened(table[positions])[:, :, None] for table in (fresh.cos, fresh.sin))
    axis = -1 if fresh.interleaved else -2
    a, b = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if fresh.interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack((a * cos - b * sin, b * cos + a * sin), axis).flatten(-2)
    return torch.cat((turned.to(x.dtype), x[..., 2 * pairs :]), -1)
