"""The rules for attention, whichever module called it: the QKV projections, and SDPA."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megawatt.compat.sdpa import attend, scaled_dot_product_attention
from megawatt.graph.rewriter import Rewriter
from megawatt.graph.rules.layers import LinearOperands, layer_of, precision_of
from megawatt.nn.linear import is_worth_calling
from megawatt.nn.sdpa import why_sdpa_is_better
from megawatt.ops.matmul.formats.op import plain_linear
from megawatt.ops.matmul.gemm import MAX_TERMS
from megawatt.ops.matmul.op import projections
from megawatt.runtime.backend_log import FALLBACK, BackendLog
from megawatt.runtime.ir import Value
from megawatt.runtime.retention import retaining

_MIN_KEPT_KEYS = 8192


def sdpa(rewriter: Rewriter, node: Value) -> None:
    may_replace = not (node.is_random and rewriter.options.keeps_rng_stream)
    takes_gqa = rewriter.options.is_users or not rewriter.options.has_dynamic_sizes
    axes = 1 if node.kwargs.get("enable_gqa") and takes_gqa else 2
    if node.ndim == 4 and may_replace and all(x.shape[:axes] == node.shape[:axes] for x in heads_of(node)):
        is_fp8 = rewriter.options.attention_precision and len({x.shape[1] for x in heads_of(node)[1:]}) == 1
        run = _run_fp8_sdpa if is_fp8 else _run_sdpa
        wrappers = (retaining, run) if _is_worth_keeping(rewriter, node) else (run,)
        rewriter.fuse([node], *wrappers, *node.args, **node.kwargs).note(kind="sdpa")


def _is_worth_keeping(rewriter: Rewriter, node: Value) -> bool:
    """Returns whether a checkpoint should keep a long attention's result, in memory that fusing its block has freed.

    Stock holds the most for heads that it norms by RMS and rotates, in fp32. Other blocks have too little to spare.
    """
    query, key, _ = heads_of(node)
    is_long = node.requires_grad and not node.is_random and key.shape[2] >= _MIN_KEPT_KEYS
    if not is_long or query.kind != "joined_heads" or "block" not in rewriter.options.patterns:
        return False
    streams, options = query.args
    return bool(options.norm == "rms_norm" and any(stream.cos is not None for stream in streams))


def heads_of(node: Value) -> list[Value]:
    """Returns SDPA's q, k and v."""
    return [*node.args, *(node.kwargs[name] for name in ("query", "key", "value") if name in node.kwargs)][:3]


def qkv(rewriter: Rewriter, node: Value) -> None:
    """Runs the layers of one module that read the same tensor as one GEMM."""
    # Only a Transformer's attention has its layers in a scope of their own. Others could be its router.
    has_scope = any(patch.pattern == "projections" for patch in node.scope)
    if has_scope or not rewriter.options.has_dynamic_sizes or (rewriter.options.is_users and not rewriter.precision):
        fuse_projections(rewriter, layers_beside(rewriter, node))


def layers_beside(rewriter: Rewriter, node: Value) -> dict[Value, LinearOperands]:
    """Returns the layers of a layer's module that read its input, by their outputs."""
    if (layer := layer_of(rewriter, node)) is None:
        return {}
    found = {each: layer_of(rewriter, each) for each in sorted(layer.x.readers) if each.scope == node.scope}
    return {each: parts for each, parts in found.items() if parts is not None and parts.x is layer.x}


def fuse_projections(rewriter: Rewriter, group: dict[Value, LinearOperands]) -> None:
    if len(outputs := list(group)[:MAX_TERMS]) > 1:
        (x, *_), weights, biases = zip(*map(group.__getitem__, outputs), strict=True)
        run = _run_projections if rewriter.options.may_be_small else projections
        rewriter.fuse(outputs, run, x, weights, biases, precision_of(rewriter, outputs[0]))


def _run_sdpa(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    ours = why_sdpa_is_better(query, query.shape[-1]) is None
    out: Tensor = (scaled_dot_product_attention if ours else F.scaled_dot_product_attention)(query, *args, **kwargs)
    return out


def _run_fp8_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if (reason := why_sdpa_is_better(query, max(query.shape[-1], value.shape[-1]))) is not None:
        BackendLog.note({(FALLBACK, f"its attention ran without FP8: {reason}")})
        return _run_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return attend(query, key, value, attn_mask, is_causal, scale=scale, dropout=dropout_p, precision="fp8")


def _run_projections(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], precision: str | None
) -> Sequence[Tensor]:
    if not is_worth_calling("qkv", x, precision):
        return [plain_linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return projections(x, weights, biases, precision)
