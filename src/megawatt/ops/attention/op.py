"""The public attention ops, and the validation of their arguments."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megawatt.ops.attention.backends import solve
from megawatt.ops.attention.block_mask.states import check_block_mask
from megawatt.ops.attention.fp8.backends import solve_in_fp8
from megawatt.ops.attention.problem import AttentionOptions, AttentionProblem, Window, window_sizes
from megawatt.ops.attention.repeats import as_before
from megawatt.ops.precision import cast_for_matmul
from megawatt.ops.validate import INDEX_DTYPES, check_number, check_offsets, check_softcap, check_tensor

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    block_mask: "BlockMask | None" = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    precision: str | None = None,
) -> Any:
    """Returns softmax(q kᵀ * scale) v, for q [B, H, Sq, D], k [B, Hkv, Sk, D] and v [B, Hkv, Sk, Dv].

    `causal` aligns the last query with the last key. `window=W` keeps keys at a distance under W, and
    `window=(left, right)` is inclusive, with -1 for no limit. `softcap` applies before `bias` is added. `bias`
    and `mask` (True where attention is allowed) broadcast to [B, H, Sq, Sk]. `sinks` [H] are logits that join
    each softmax and carry no value. A query that sees no key gives zeros. With `return_lse`, the result is
    (out, lse), where lse is the fp32 log-sum-exp of each query's scores, [B, H, Sq].

    `block_mask` is FlexAttention's `BlockMask`: empty blocks are skipped, and partial ones obey its `mask_mod`.

    `precision="fp8"` allows 8-bit matmuls, for an error of about 4%. It applies to inference with heads of up to 128,
    with no option but `causal`, `scale` and a mask of keys. Other calls, and those that it would slow down, ignore it.
    """
    is_plain = dropout == 0 and all(x is None for x in (window, softcap, sinks, bias, mask, block_mask, precision))
    if is_plain and not return_lse and (out := as_before(dense_problem, q, k, v, causal, scale)) is not None:
        return out
    return attention_with_spans(
        q, k, v, None, causal=causal, scale=scale, window=window, softcap=softcap, sinks=sinks, bias=bias, mask=mask,
        block_mask=block_mask, dropout=dropout, return_lse=return_lse, precision=precision,
    )  # fmt: skip


def attention_with_spans(q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None, **options: Any) -> Any:
    """Runs `attention`, where `spans` may list each query's interval of keys in place of `causal` and `window`."""
    precision = options.pop("precision", None)
    problem = dense_problem(q, k, v, **options)._replace(spans=spans)
    out, lse = solve(problem) if precision is None else solve_in_fp8(problem, precision)
    if q.ndim != 4:
        out = out.reshape(*q.shape[:-1], v.shape[-1])
    return (out, lse.reshape(q.shape[:-1])) if problem.options.return_lse else out


def dense_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    block_mask: "BlockMask | None" = None,
    **options: Any,
) -> AttentionProblem:
    q, k, v = check_heads(q, k, v, head_axis=-3)
    scores = (*q.shape[:-1], k.shape[-2])
    if sinks is not None:
        check_tensor("sinks", sinks, same_device_as=q, shape=q.shape[-3:-2])
    if bias is not None:
        check_tensor("bias", bias, same_device_as=q)
        bias = _broadcast_to_scores("bias", bias, scores)
    if mask is not None:
        check_tensor("mask", mask, same_device_as=q, dtypes=(torch.bool,))
        mask = _broadcast_to_scores("mask", mask, scores)
    q, k, v = _batched(q), _batched(k), _batched(v)
    if block_mask is not None:
        check_block_mask(block_mask, q, k)
        if mask is not None:  # kernels take one boolean mask
            bias, mask = torch.where(mask, q.new_zeros(()) if bias is None else bias, -torch.inf), None
        if q.numel() == 0 or k.numel() == 0:
            block_mask = None
    return AttentionProblem(q, k, v, check_options(q, **options), sinks, bias, mask, block_mask=block_mask)


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
) -> Any:
    """Runs `attention` within each of the sequences that are packed into q [Tq, H, D], k [Tk, Hkv, D] and v.

    Sequence i has queries cu_seqlens_q[i] to cu_seqlens_q[i + 1], and likewise keys, whose offsets default to the
    queries'. Sequences may be empty; rows outside all of them give zeros. The schedule is made on the device, so
    `max_seqlen_q` and `max_seqlen_k` are not needed. lse is [H, Tq].
    """
    for name, max_seqlen in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if max_seqlen is not None and not isinstance(max_seqlen, Tensor):
            check_number(name, max_seqlen, low=0)
    problem = packed_problem(
        q, k, v, cu_seqlens_q, cu_seqlens_k, causal=causal, scale=scale, window=window, softcap=softcap, sinks=sinks,
        dropout=dropout, return_lse=return_lse,
    )  # fmt: skip
    out, lse = solve(problem)
    out = out.squeeze(0).transpose(0, 1)
    return (out, lse.squeeze(0)) if return_lse else out


def packed_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    sinks: Tensor | None = None,
    **options: Any,
) -> AttentionProblem:
    """Validates a varlen call, and returns a problem that has all the sequences in one batch entry."""
    q, k, v = check_heads(q, k, v, head_axis=-2)
    if q.ndim != 3:
        raise ValueError(f"q must have shape [tokens, heads, D], got {list(q.shape)}")
    sequences = check_sequences(q, k, cu_seqlens_q, cu_seqlens_k)
    if sinks is not None:
        check_tensor("sinks", sinks, same_device_as=q, shape=q.shape[1:2])
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v))
    return AttentionProblem(q, k, v, check_options(q, **options), sinks, sequences=sequences)


def check_heads(q: Tensor, k: Tensor, v: Tensor, *, head_axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Validates q, k and v, and returns them cast as autocast would cast them."""
    q, k, v = cast_for_matmul(q), cast_for_matmul(k), cast_for_matmul(v)
    check_tensor("q", q, min_dims=3)
    check_tensor("k", k, same_device_as=q, dtypes=(q.dtype,), min_dims=3)
    check_tensor("k", k, shape=(*q.shape[:-3], *k.shape[-3:-1], q.shape[-1]))
    check_tensor("v", v, same_device_as=q, dtypes=(q.dtype,), min_dims=3)
    check_tensor("v", v, shape=(*k.shape[:-1], v.shape[-1]))
    heads, kv_heads = q.shape[head_axis], k.shape[head_axis]
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(f"k must have a number of heads that divides the {heads} of q, got {kv_heads}")
    if q.shape[-1] == 0 or v.shape[-1] == 0:
        raise ValueError(f"q and v must have a head size of at least 1, got {q.shape[-1]} and {v.shape[-1]}")
    return q, k, v


def check_options(
    q: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    deterministic: bool = False,
) -> AttentionOptions:
    return AttentionOptions(
        int(q.shape[-1]) ** -0.5 if scale is None else check_number("scale", scale),
        *window_sizes(bool(causal), window),
        check_softcap(softcap),
        check_number("dropout", dropout, low=0, high=1),
        bool(return_lse),
        bool(deterministic),
    )


def check_sequences(q: Tensor, k: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None) -> tuple[Tensor, Tensor]:
    check_offsets("cu_seqlens_q", cu_seqlens_q, q, q.shape[0])
    if cu_seqlens_k is None:
        if k.shape[0] != q.shape[0]:
            raise ValueError(f"cu_seqlens_k must be given when k has {k.shape[0]} tokens and q {q.shape[0]}, got None")
        cu_seqlens_k = cu_seqlens_q
    check_tensor("cu_seqlens_k", cu_seqlens_k, same_device_as=q, shape=cu_seqlens_q.shape, dtypes=INDEX_DTYPES)
    check_offsets("cu_seqlens_k", cu_seqlens_k, q, k.shape[0])
    return cu_seqlens_q, cu_seqlens_k


def _batched(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else x.reshape(x.shape[:-3].numel(), *x.shape[-3:])


def _broadcast_to_scores(name: str, x: Tensor, scores: tuple[int, ...]) -> Tensor:
    """Returns a bias or a mask with four dimensions, each of size 1 where `x` is broadcast."""
    if x.ndim > len(scores) or any(x.shape[-axis] not in (1, scores[-axis]) for axis in range(1, x.ndim + 1)):
        raise ValueError(f"{name} must have a shape that broadcasts to {list(scores)}, got {list(x.shape)}")
    x = x[(None,) * (len(scores) - x.ndim)]
    return _batched(x if x.shape[:-3].numel() == 1 else x.expand(*scores[:-3], *x.shape[-3:]))
