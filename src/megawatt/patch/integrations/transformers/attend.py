"""The attention function that transformers calls for us."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from megawatt.graph import monitor
from megawatt.graph.call import OPAQUE
from megawatt.graph.proxy import target_of
from megawatt.graph.sharing import Labelled
from megawatt.graph.tracer import Opaque, active_tracer
from megawatt.nn.sdpa import causal_from_top_left, why_sdpa_is_better
from megawatt.ops.attention.op import attention_with_spans
from megawatt.ops.precision import matmul_dtype
from megawatt.patch.base import Patch, is_plain, patch_of
from megawatt.patch.deferred import computed
from megawatt.patch.integrations.transformers.eager import NEEDS_EAGER, is_causal, run_eager, why_eager
from megawatt.patch.integrations.transformers.mask import SpanMask
from megawatt.patch.integrations.transformers.paged import PagedKV, attend_to_pages
from megawatt.runtime.backend_log import FALLBACK, BackendLog
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.launch_modes import compile_pool, launches_are_free
from megawatt.runtime.refusal import Refusal

OPAQUE[Cache] = {"update": lambda keys, values, *_, **__: (keys, values)}
OPAQUE[SpanMask] = {}
_OPTIONS = ("dropout", "scaling", "is_causal", "position_bias", "softcap", "s_aux")  # all that we and SDPA read


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """Returns the output as [B, S, H, D], and the weights if they were asked for."""
    is_compiling, mask = torch.compiler.is_compiling(), attention_mask
    if not is_compiling and type(mask) is SpanMask and mask.is_edited:
        mask = mask.value()
    is_eager = target_of(module.config)._attn_implementation == "eager"
    if is_eager:
        options["is_causal"] = False  # the eager function knows only its mask
    patch = None if is_compiling else patch_of(module, "attention")
    is_monitored = not is_compiling and monitor.active_guard.value is not None
    if not is_compiling and type(options.get("cache")).__name__ == "PagedAttentionCache":
        # In some releases the stock loop of continuous batching leaves the update of its cache to this function.
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if (reason := why_eager(module, mask, options, is_eager)) is None:
        if is_monitored:
            return _monitored(module, query, key, value, mask, options), None
        return _attend(module, query, key, value, mask, options, patch), None
    if is_monitored and active_tracer.value is not None and (reason != NEEDS_EAGER or isinstance(key, Opaque)):
        raise Refusal(reason)
    if patch is not None:
        patch.note_fallback(reason)
    return run_eager(module, query, key, value, mask=mask, is_eager=is_eager, options=options)


def _monitored(module: nn.Module, q: Any, k: Any, v: Any, mask: Any, options: dict[str, Any]) -> Tensor:
    """Adds the whole of attention to a trace as one node."""
    if (tracer := active_tracer.value) is None:
        return _like_output(module, q, k, v)
    given = tracer.unpack(mask, SpanMask.parts, 5) if type(mask) is Opaque else mask
    options = {name: options[name] for name in _OPTIONS if name in options}
    facts = {"kind": "attention", "is_random": bool(options.get("dropout"))}
    read = getattr(module, "is_causal", True), getattr(module, "num_key_value_groups", None)  # by us or by SDPA
    return tracer.leaf(_traced, _like_output, Labelled(module, read), q, k, v, given, options, **facts)


def _traced(site: Labelled, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
    """Runs attention in a replay. It also reports to the traced module's log, since other layers may replay it."""
    with BackendLog() as ran:
        out = _attend(site.value, q, k, v, SpanMask(*mask) if isinstance(mask, list) else mask, options, None)
    BackendLog.note(ran.entries)
    if (patch := patch_of(site.value, "attention")) is not None:
        patch.backend_log.entries.update((op, backend) for op, backend in ran.entries if op != FALLBACK)
    return out


def _like_output(_: Any, q: Any, k: Any, v: Any, *rest: Any) -> Tensor:
    zeros = torch.zeros((q.shape[0], q.shape[2], q.shape[1], v.shape[3]), dtype=q.dtype, device=q.device)
    return zeros.to(matmul_dtype(zeros))


def _attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
    patch: Patch | None,
) -> Tensor:
    if type(k) is PagedKV or type(v) is PagedKV:
        with contextlib.nullcontext() if patch is None else patch.backend_log:
            if (paged := attend_to_pages(q, k, v, mask, options)) is not None:
                return paged
        k, v = computed(k), computed(v)
    # SDPA would drop these two.
    beyond_sdpa = options.get("softcap") is not None or options.get("s_aux") is not None
    if (reason := None if beyond_sdpa else _why_sdpa(q, k, v, mask)) is not None:
        if patch is not None:
            patch.note_fallback(reason)
        elif not torch.compiler.is_compiling() and compile_pool.value is None:  # a dry run has no KV cache
            BackendLog.note({(FALLBACK, f"its attention ran in SDPA: {reason}")})
        out: Tensor = sdpa_attention_forward(module, q, k, v, mask, **options)[0]
        return out
    with contextlib.nullcontext() if patch is None else patch.backend_log:
        return _ours(module, q, k, v, mask, options)


def _ours(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    spans, bias, causal = None, options.get("position_bias"), False
    if bias is not None:
        bias = bias.contiguous()  # T5's has its heads innermost, and the kernel reads along the keys
    if mask is None:
        if is_causal(module, q, options):
            spans, causal = causal_from_top_left(q, k)
    elif isinstance(mask, SpanMask) and not (bias is not None and mask.may_have_empty_rows):
        spans, mask = mask.spans, mask.unpadded
    elif mask.dtype != torch.bool:
        bias, mask = mask if bias is None else bias + mask, None
    elif bias is not None:
        # Beside a position bias the stock mask is finite, so a query that sees no key averages all values.
        bias, mask = torch.where(mask, bias, torch.finfo(bias.dtype).min), None
    arguments = {"scale": options.get("scaling"), "softcap": options.get("softcap"), "sinks": options.get("s_aux")}
    arguments |= {"causal": causal, "bias": bias, "mask": mask, "dropout": options.get("dropout", 0.0)}
    out: Tensor = attention_with_spans(q, k, v, spans, **arguments)
    return out.transpose(1, 2).contiguous()


def _why_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    # One query of each row takes less time on the GPU than our call does on the host.
    if q.shape[2] == 1 and mask is None and q.is_cuda and not (launches_are_free() or forced_backend("attention")):
        return "SDPA is cheaper to call for one query"
    if not all(is_plain(x) and x.ndim == 4 and x.shape[0] == q.shape[0] for x in (q, k, v)) or k.shape[1] != v.shape[1]:
        return "its inputs were sharded, or broadcast against each other"
    if isinstance(mask, SpanMask) and (
        mask.shape[0] not in (1, q.shape[0]) or mask.shape[2:] != (q.shape[2], k.shape[2])
    ):
        return "its mask had another shape than its scores"
    is_bias = not (mask is None or isinstance(mask, SpanMask) or mask.dtype == torch.bool)
    if is_bias and forced_backend("attention") is None:
        return "it was given a ready-made float mask"
    return why_sdpa_is_better(v, max(q.shape[3], v.shape[3]), has_spans=isinstance(mask, SpanMask))
