"""flash-attn's `flash_attn_with_kvcache`: decoding against a dense or a paged KV cache."""

from typing import Any

from torch import Tensor

from megawatt.compat.arguments import (
    WindowSize,
    check_axes,
    check_rotary_tables,
    check_slopes,
    check_table,
    shared_options,
)
from megawatt.ops.attention.cache import attend
from megawatt.ops.attention.cache_inputs import OUT_OF_RANGE, KVCacheView, NewTokens
from megawatt.ops.validate import INDEX_DTYPES, check_number, check_tensor


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, which stay as they are, and attends to all that they hold.

    q is [B, Sq, H, D]. The caches are [B, capacity, Hkv, D], or with `block_table` [pages, page size, Hkv, D], for
    any page size. The rotary tables are [positions, rotated dimensions / 2]. There is no backward.
    """
    cache = _check_cache(q, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    new = None
    if k is not None or v is not None:
        if cache_seqlens is None:
            raise ValueError("cache_seqlens must say where to append k and v, got None")
        new = _check_new_tokens(q, cache, k, v, rotary_cos, rotary_sin)._replace(interleaved=bool(rotary_interleaved))
    elif rotary_cos is not None or rotary_sin is not None:
        raise ValueError("rotary_cos and rotary_sin need a k and a v to append, got None")
    if isinstance(cache.lengths, int) and not 0 <= cache.lengths <= cache.capacity - (new.k.shape[1] if new else 0):
        raise ValueError(f"{OUT_OF_RANGE}, got a length of {cache.lengths} and room for {cache.capacity}")
    slopes = None if alibi_slopes is None else check_slopes(alibi_slopes, q, len(q))[:, :, None, None]
    splits = int(check_number("num_splits", num_splits, low=0))
    options = shared_options(softmax_scale, causal, window_size, softcap)
    out, lse = attend(q, cache, new, slopes, splits, return_lse=return_softmax_lse, **options)
    return (out, lse) if return_softmax_lse else out


def _check_cache(
    q: Tensor, k: Tensor, v: Tensor, lengths: Any, batch_idx: Tensor | None, starts: Tensor | None, table: Tensor | None
) -> KVCacheView:
    check_axes("q", q, ("batch", "queries", "heads", "D"))
    check_axes("k_cache", k, ("batch or pages", "length", "heads", q.shape[3]))
    check_axes("v_cache", v, (*k.shape[:3], "D"))
    for name, x in (("k_cache", k), ("v_cache", v)):
        check_tensor(name, x, same_device_as=q, dtypes=(q.dtype,))
        if 0 in x.shape[1:] or (x.stride(3) != 1 and x.shape[3] > 1):
            raise ValueError(f"{name} must have room for a token, and a contiguous last dimension, got {list(x.shape)}")
    batch, heads = len(q), q.shape[2]
    if heads % k.shape[2]:
        raise ValueError(f"k_cache must have a number of heads that divides the {heads} of q, got {k.shape[2]}")
    for name, value in (("cache_seqlens", lengths), ("cache_batch_idx", batch_idx), ("cache_leftpad", starts)):
        if value is not None and not (name == "cache_seqlens" and isinstance(value, int)):
            check_tensor(name, value, same_device_as=q, shape=(batch,), dtypes=INDEX_DTYPES)
    if table is not None:
        if batch_idx is not None:
            raise ValueError("cache_batch_idx and block_table both pick the rows of the cache; give one of them")
        check_table(table, q, batch)
    elif batch_idx is not None:
        table = batch_idx[:, None]  # a row of the cache is one long page
    elif len(k) < batch:
        raise ValueError(f"k_cache must have a row for each of the {batch} sequences of q, got {len(k)}")
    elif len(k) > batch:
        k, v = k[:batch], v[:batch]
    cache = KVCacheView(k, v, lengths, starts, table)
    return cache._replace(lengths=cache.capacity) if lengths is None else cache


def _check_new_tokens(q: Tensor, cache: KVCacheView, k: Any, v: Any, cos: Any, sin: Any) -> NewTokens:
    check_axes("k", k, (len(q), "new tokens", *cache.k.shape[2:]))
    check_axes("v", v, (*k.shape[:3], cache.v.shape[3]))
    check_tensor("k", k, same_device_as=q, dtypes=(q.dtype,))
    check_tensor("v", v, same_device_as=q, dtypes=(q.dtype,))
    if cos is not None or sin is not None:
        check_rotary_tables(cos, sin, q, prefix="rotary_")
    return NewTokens(k, v, cos, sin)
