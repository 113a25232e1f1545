"""The rules that restate a merged layer as layers over slices of its weight.

Flux's single block runs attention and an MLP side by side, and joins their results for one last layer. Flux.2's also
has one first layer for both. Taken apart, they are projections and an MLP, and nothing is concatenated.
"""

import torch
import torch.nn.functional as F

from megawatt.graph.rewriter import Rewriter, only_user, single_use
from megawatt.graph.rules.columns import CATS, columns_of, parts_of
from megawatt.graph.rules.layers import LinearOperands, layer_of
from megawatt.runtime.ir import Value

ALIGNMENT = 8  # elements; a GEMM would copy any other slice


def joined_input(rewriter: Rewriter, node: Value) -> None:
    """Restates the layer of two concatenated inputs as the sum of two layers."""
    if (layer := _sliceable(rewriter, node)) is None or node.dtype == torch.float16:  # in which a term may overflow
        return
    parts = parts_of(single_use(layer.x, *CATS), *CATS)
    if len(parts) == 2 and all(x.dtype == layer.x.dtype and x.shape[-1] % ALIGNMENT == 0 for x in parts):
        weights = split_of(rewriter, node, layer.weight, [x.shape[-1] for x in parts], 1)
        first = rewriter.insert(node, F.linear, parts[0], weights[0], None)
        rewriter.restate(node, torch.add, rewriter.insert(node, F.linear, parts[1], weights[1], layer.bias), first)


def split_output(rewriter: Rewriter, node: Value) -> None:
    """Restates a layer whose result is split in two unequal parts as a layer for each."""
    if (layer := _sliceable(rewriter, node)) is None or (split := only_user(node, "split")) is None:
        return
    parts = sorted(split.readers, key=lambda part: columns_of(part)[1].start)
    sizes = [len(columns_of(part)[1]) for part in parts]
    if len(set(sizes)) == len(sizes) == 2 and sum(sizes) == node.shape[-1] and not any(n % ALIGNMENT for n in sizes):
        biases = split_of(rewriter, node, layer.bias, sizes, 0) if layer.bias else (None, None)
        for part, weight, bias in zip(parts, split_of(rewriter, node, layer.weight, sizes, 0), biases, strict=True):
            rewriter.replace(part, rewriter.insert(node, F.linear, layer.x, weight, bias, shape=part.shape))


def _sliceable(rewriter: Rewriter, node: Value) -> LinearOperands | None:
    """Returns a layer of a block whose weight is stored as it is read. A quantised one would be expanded twice."""
    layer, is_in_block = layer_of(rewriter, node), any(patch.pattern in ("attention", "block") for patch in node.scope)
    return layer if layer and is_in_block and layer.weight.is_input else None


def split_of(rewriter: Rewriter, before: Value, x: Value, sizes: list[int], axis: int) -> list[Value]:
    with rewriter.graph.inserting_before(before):
        split = rewriter.graph.call(torch.split, (x, sizes, axis), kind="split", scope=before.scope)
        parts = [rewriter.graph.item(split, at, x, scope=before.scope) for at in range(len(sizes))]
    shapes = (torch.Size((*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in sizes)
    return [part.note(shape=shape) for part, shape in zip(parts, shapes, strict=True)]
