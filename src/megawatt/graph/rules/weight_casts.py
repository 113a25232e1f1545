"""The rule by which one launch casts all the fp32 weights that autocast would cast one by one."""

import torch

from megawatt.graph.rewriter import Rewriter
from megawatt.ops.matmul.casts import cast_at_once, cast_from, offsets_of
from megawatt.runtime.ir import Value

KIND = "cast_weight"


def at_once(rewriter: Rewriter, node: Value) -> None:
    """At the first linear layer, has every layer read its weight and its bias from one buffer."""
    layers = [
        x for x in rewriter.graph.nodes if x.kind == "linear" and (x.dtype, x.device) == (node.dtype, node.device)
    ]
    if not rewriter.options.casts_weights or node.dtype.itemsize != 2 or node is not layers[0]:
        return
    readers: dict[Value, list[Value]] = {}
    for layer in layers:
        for x in layer.bind_arguments(input=None, weight=None, bias=None)[1:]:
            # Without a backward, stock keeps only the casts of trainable weights, and frees each of the others.
            is_kept = x is not None and (x.requires_grad or layer.requires_grad)
            if is_kept and x.is_input and rewriter.is_weight(x) and x.dtype == torch.float32 and x.shape.numel():
                readers.setdefault(x, []).append(layer)
    if len(weights := list(readers)) < 2:
        return
    *offsets, total = offsets_of([x.shape.numel() for x in weights])
    buffer = rewriter.insert(node, cast_at_once, weights, node.dtype, shape=(total,)).note(requires_grad=False)
    for weight, offset in zip(weights, offsets, strict=True):
        cast = rewriter.insert(readers[weight][0], cast_from, weight, buffer, offset, shape=weight.shape)
        cast.note(kind=KIND, requires_grad=weight.requires_grad and torch.is_grad_enabled())
        for layer in readers[weight]:
            layer.replace_input_with(weight, cast)
