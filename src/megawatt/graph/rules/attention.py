"""Attention, whichever module called it: its projections and its core."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megawatt.compat.sdpa import scaled_dot_product_attention
from megawatt.graph.rewriter import Rewriter
from megawatt.graph.rules.layers import layer_of
from megawatt.nn.linear import is_worth_calling
from megawatt.nn.sdpa import why_sdpa_is_better
from megawatt.ops.matmul.op import projections
from megawatt.runtime.ir import Value


def core(rewriter: Rewriter, node: Value) -> None:
    heads = [*node.args, *(node.kwargs[name] for name in ("query", "key", "value") if name in node.kwargs)][:3]
    may_draw = not (node.is_random and rewriter.options.keeps_draws)
    if node.ndim == 4 and may_draw and all(x.shape[:2] == node.shape[:2] for x in heads):
        rewriter.fuse([node], _run_core, node.args, node.kwargs)


def shared_input(rewriter: Rewriter, node: Value) -> None:
    """Runs the layers of one module that read the same tensor as one GEMM."""
    if (layer := layer_of(rewriter, node)) is None:
        return
    found = {each: layer_of(rewriter, each) for each in sorted(layer[0].readers) if each.scope == node.scope}
    group = [(each, *parts) for each, parts in found.items() if parts is not None and parts[0] is layer[0]][:3]
    # Only a Transformer's attention has its layers in a scope of their own. Others could be its router.
    is_attention = not rewriter.options.has_open_sizes or any(patch.pattern == "projections" for patch in node.scope)
    if len(group) > 1 and is_attention:
        outputs, _, weights, biases = zip(*group, strict=True)
        options = rewriter.precision, rewriter.options.has_open_sizes
        rewriter.fuse(outputs, _run_projections, layer[0], weights, biases, *options)


def _run_core(args: Any, kwargs: Any) -> Tensor:
    q = args[0] if args else kwargs["query"]
    ours = why_sdpa_is_better(q, q.shape[-1]) is None
    out: Tensor = (scaled_dot_product_attention if ours else F.scaled_dot_product_attention)(*args, **kwargs)
    return out


def _run_projections(x: Tensor, weights: Any, biases: Any, precision: str | None, may_be_small: bool) -> Any:
    if may_be_small and not is_worth_calling("qkv", x, precision):
        return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return projections(x, weights, biases, precision)
