"""The rule by which one launch casts all the fp32 weights that autocast would cast one by one."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from megawatt.graph.rewriter import Rewriter
from megawatt.ops.matmul.casts import cast_at_once, cast_from, offsets_of
from megawatt.runtime.ir import Value, upstream

KIND = "cast_weights"
# A group's gradients are cast in one launch, when the last has come. It is about a layer, and less than DDP's bucket.
_GROUP_ELEMENTS = 6 << 20


def at_once(rewriter: Rewriter, node: Value) -> None:
    """Makes every linear layer read its weight and its bias from one buffer. It acts only at the first layer."""
    if not rewriter.options.casts_weights or node.dtype.itemsize != 2 or not _is_first_layer(node):
        return
    readers: dict[Value, list[Value]] = {}
    for layer in (x for x in rewriter.graph.nodes if _is_layer_like(x, node)):
        for x in layer.bind_arguments(input=None, weight=None, bias=None)[1:]:
            reader = layer
            if x is not None and x.kind == "t" and x.readers == [layer]:  # as `x @ weight` has become
                reader, x = x, x.args[0]
            # Without a backward, stock keeps only the casts of trainable weights, and frees each of the others.
            is_kept = x is not None and (x.requires_grad or layer.requires_grad)
            if is_kept and x.is_input and rewriter.is_weight(x) and x.dtype == torch.float32 and x.shape.numel():
                readers.setdefault(x, []).append(reader)
    if len(weights := list(readers)) < 2:
        return
    *starts, total = offsets_of([x.shape.numel() for x in weights])
    offsets = dict(zip(weights, starts, strict=True))
    first = min(reader for each in readers.values() for reader in each)
    buffer = rewriter.insert(first, cast_at_once, weights, node.dtype, shape=(total,), dtype=node.dtype)
    buffer.note(requires_grad=False)
    for group in _groups(readers, list(rewriter.graph.nodes)[-1].reads):
        with rewriter.graph.inserting_before(min(reader for x in group for reader in readers[x])):
            call = rewriter.graph.call(cast_from, (buffer, [offsets[x] for x in group], *group), kind=KIND)
            casts = [rewriter.graph.item(call, at, x) for at, x in enumerate(group)]
        for weight, cast in zip(group, casts, strict=True):
            cast.note(dtype=node.dtype, requires_grad=weight.requires_grad and torch.is_grad_enabled())
            for reader in readers[weight]:
                reader.note(dtype=node.dtype).replace_input_with(weight, cast)


def is_cast(value: Value) -> bool:
    return bool(value.kind == "item" and value.args[0].kind == KIND)


def _is_layer_like(value: Value, layer: Value) -> bool:
    return value.kind == "linear" and (value.dtype, value.device) == (layer.dtype, layer.device)


def _is_first_layer(layer: Value) -> bool:
    """Returns whether no such layer precedes it. It looks backward, so that all layers together take linear time."""
    earlier = layer.prev
    while isinstance(earlier, Value) and not _is_layer_like(earlier, layer):
        earlier = earlier.prev
    return not isinstance(earlier, Value)  # the list of nodes ends in a sentinel


def _groups(readers: Mapping[Value, Sequence[Value]], outputs: Sequence[Value]) -> Iterator[list[Value]]:
    """Yields runs of weights that are trained alike and serve the same outputs, any of which the caller may drop."""
    sources = [upstream([x]) for x in outputs]
    group, last_kind = list[Value](), None
    for weight, layers in readers.items():
        kind = weight.requires_grad, [not each.isdisjoint(layers) for each in sources]
        size = sum(x.shape.numel() for x in (*group, weight))
        if group and (kind != last_kind or (weight.ndim > 1 and size > _GROUP_ELEMENTS)):
            yield group
            group = []
        group, last_kind = [*group, weight], kind
    yield group
