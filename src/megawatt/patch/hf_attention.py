"""The attention function that transformers calls for us. It works on any module, patched or not."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import output_capturing

from megawatt.nn.sdpa import causal_from_top_left, why_sdpa_is_better
from megawatt.ops.attention.op import attention_with_spans
from megawatt.patch.base import is_plain, patch_of
from megawatt.patch.hf_mask import SpanMask
from megawatt.runtime.backends import forced_backend


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """Returns the output as [B, S, H, D], and the weights if they were asked for."""
    patch = None if torch.compiler.is_compiling() else patch_of(module, "attention")
    if _wants_weights(options):
        if patch is not None:
            patch.note_fallback("it was asked for its weights")
        return _eager(module, query, key, value, attention_mask, options)
    # SDPA would drop these two.
    beyond_sdpa = options.get("softcap") is not None or options.get("s_aux") is not None
    reason = None if beyond_sdpa else _why_sdpa(query, key, value, attention_mask)
    if reason is not None:
        if patch is not None:
            patch.note_fallback(reason)
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if patch is None:
        return _ours(module, query, key, value, attention_mask, options), None
    with patch.ledger:
        return _ours(module, query, key, value, attention_mask, options), None


def _ours(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    spans, bias, causal = None, options.get("position_bias"), False
    if bias is not None:
        bias = bias.contiguous()  # T5's has its heads innermost, and the kernel reads along the keys
    if mask is None:
        if _is_causal(module, q, options):
            spans, causal = causal_from_top_left(q, k)
    elif bias is not None and mask.dtype == torch.bool and (not isinstance(mask, SpanMask) or mask.may_be_blind):
        # Beside a position bias the stock mask is finite, so a query that sees no key averages all values.
        bias, mask = torch.where(mask, bias, torch.finfo(bias.dtype).min), None
    elif isinstance(mask, SpanMask):
        spans, mask = mask.spans, mask.unpadded
    elif mask.dtype != torch.bool:
        bias, mask = mask if bias is None else bias + mask, None
    out: Tensor = attention_with_spans(
        q, k, v, spans, causal=causal, scale=options.get("scaling"), softcap=options.get("softcap"),
        sinks=options.get("s_aux"), bias=bias, mask=mask, dropout=options.get("dropout", 0.0),
    )  # fmt: skip
    return out.transpose(1, 2).contiguous()


def _is_causal(module: nn.Module, q: Tensor, options: dict[str, Any]) -> bool:
    causal = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if causal is None else causal) and q.shape[2] > 1


def _why_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    if not all(is_plain(x) and x.ndim == 4 and x.shape[0] == q.shape[0] for x in (q, k, v)) or k.shape[1] != v.shape[1]:
        return "its inputs were sharded, or broadcast against each other"
    if isinstance(mask, SpanMask) and (
        mask.shape[0] not in (1, q.shape[0]) or mask.shape[2:] != (q.shape[2], k.shape[2])
    ):
        return "its mask had another shape than its scores"
    if mask is not None and mask.dtype != torch.bool and forced_backend("attention") is None:
        return "it was given a ready-made float mask"
    return why_sdpa_is_better(v, max(q.shape[3], v.shape[3]), has_spans=isinstance(mask, SpanMask))


def _wants_weights(options: dict[str, Any]) -> bool:
    # Some models keep output_attentions from their attention function, and collect the weights by hooks.
    collected = output_capturing._active_collector.get() or ()
    return bool(options.get("output_attentions")) or any("attentions" in name for name in collected)


def _eager(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Any:
    files = (sys.modules[base.__module__] for base in type(module).__mro__)
    eager = next((file.eager_attention_forward for file in files if hasattr(file, "eager_attention_forward")), None)
    if eager is None:
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    if mask is None and _is_causal(module, q, options):
        mask = torch.ones((q.shape[2], k.shape[2]), dtype=torch.bool, device=q.device).tril()[None, None]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, q.new_zeros(()), torch.finfo(q.dtype).min)
    return eager(module, q, k, v, mask, **options)
