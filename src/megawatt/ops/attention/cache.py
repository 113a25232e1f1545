"""Attention against a KV cache whose lengths live on the device."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from megawatt.ops.attention.backends import solve
from megawatt.ops.attention.cache_inputs import OUT_OF_RANGE, KVCacheView, NewTokens, queries_advance
from megawatt.ops.attention.op import check_options
from megawatt.ops.attention.problem import AttentionOptions, AttentionProblem
from megawatt.ops.precision import upcast
from megawatt.runtime import private
from megawatt.runtime.autograd import needs_gradient
from megawatt.runtime.device import why_no_kernel
from megawatt.runtime.forcing import forced_backend


def attend(
    q: Tensor,
    cache: KVCacheView,
    new: NewTokens | None = None,
    slopes: Tensor | None = None,
    splits: int = 0,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Appends `new` to the cache in place, and returns the output and the lse. q and the output are [B, Sq, H, D]."""
    checked = check_options(q, **options)._replace(splits=splits)
    tensors = [x for x in (q, slopes, *cache, *(new or ())) if isinstance(x, Tensor)]
    # The compiler fuses the PyTorch reference, and then knows of its writes.
    use_reference = torch.compiler.is_compiling() or forced_backend("attention_varlen") == "reference"
    with torch.no_grad():
        if q.is_cpu and not torch.compiler.is_compiling() and not _in_range(q, cache, new, checked):
            raise ValueError(OUT_OF_RANGE)
        if use_reference or why_no_kernel(*tensors) is not None:
            rotated, spans, q_positions = _prepare_reference(q, cache, new, checked)
        else:
            from megawatt.ops.attention.kernel.append import prepare

            rotated, spans, q_positions = prepare(q, cache, new, checked)
        problem = AttentionProblem(
            rotated.transpose(1, 2), cache.k.transpose(1, 2), cache.v.transpose(1, 2), checked, spans=spans,
            slopes=slopes, q_positions=None if slopes is None else q_positions[:, None, :, None],
            block_table=cache.table,
        )  # fmt: skip
        out, lse = solve(problem)
        out = out.transpose(1, 2).contiguous()
    if needs_gradient(*tensors) and not torch.compiler.is_compiling():
        out = _NoBackward.apply(out, *(x for x in tensors if x.requires_grad))  # type: ignore[no-untyped-call]
    return out, lse


class _NoBackward(torch.autograd.Function):
    """Raises in the backward: generating without `no_grad` works, but training cannot silently lose a gradient."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *_: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError("attention against a cache has no backward; train with flash_attn_func")


def _bounds(q: Tensor, cache: KVCacheView, new: NewTokens | None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each sequence's start, and its end before and after the append. Each is [B, 1]."""
    zeros = q.new_zeros(len(q), dtype=torch.int64)
    starts, lengths = zeros + (0 if cache.starts is None else cache.starts), zeros + cache.lengths
    return starts[:, None], lengths[:, None], lengths[:, None] + (0 if new is None else new.k.shape[1])


def _in_range(q: Tensor, cache: KVCacheView, new: NewTokens | None, options: AttentionOptions) -> Tensor:
    starts, lengths, ends = _bounds(q, cache, new)
    valid = (starts >= 0) & (starts <= lengths) & (ends <= cache.capacity)
    if new is not None and new.cos is not None:
        valid &= torch.maximum(ends, lengths + (q.shape[1] if queries_advance(options) else 1)) <= len(new.cos)
    if cache.table is not None:
        page_starts = torch.arange(cache.table.shape[1], device=q.device) * cache.k.shape[1]
        unused = (page_starts >= ends) | (page_starts + cache.k.shape[1] <= starts)
        valid &= (unused | ((cache.table >= 0) & (cache.table < len(cache.k)))).all(1, keepdim=True)
    return valid.all()


def _prepare_reference(
    q: Tensor, cache: KVCacheView, new: NewTokens | None, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Does in PyTorch what `kernel.append.prepare` does, and returns the rotated queries, their spans and positions."""
    private.assert_async(_in_range(q, cache, new, options), OUT_OF_RANGE)
    starts, lengths, ends = _bounds(q, cache, new)
    rows = torch.arange(q.shape[1], device=q.device)
    if new is not None:
        positions, page_size = lengths + torch.arange(new.k.shape[1], device=q.device), cache.k.shape[1]
        sequence = torch.arange(len(q), device=q.device)[:, None]
        page = sequence if cache.table is None else cache.table.gather(1, positions // page_size)
        cache.k[page, positions % page_size] = _apply_rope(new.k, positions, new)
        cache.v[page, positions % page_size] = new.v
        q = _apply_rope(q, lengths + rows * queries_advance(options), new)
    q_positions = rows + ends - q.shape[1]
    spans = torch.stack((q_positions - options.left, q_positions + options.right + 1), 1)
    return q, spans.clamp(starts[:, None], ends[:, None]).int(), q_positions


def _apply_rope(x: Tensor, positions: Tensor, new: NewTokens) -> Tensor:
    if new.cos is None or new.sin is None:
        return x
    pairs = new.cos.shape[1]
    cos, sin = (upcast(table[positions])[:, :, None] for table in (new.cos, new.sin))
    axis = -1 if new.interleaved else -2
    a, b = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if new.interleaved else (2, pairs)).unbind(axis)
    rotated = torch.stack((a * cos - b * sin, b * cos + a * sin), axis).flatten(-2)
    return torch.cat((rotated.to(x.dtype), x[..., 2 * pairs :]), -1)
