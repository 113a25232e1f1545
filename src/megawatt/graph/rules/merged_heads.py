"""The rule that restates one layer for q, k and v as three, so that nothing concatenates their gradients."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.graph.rewriter import Rewriter, is_returned
from megawatt.graph.rules import weight_casts
from megawatt.graph.rules.copies import transposed
from megawatt.graph.rules.layers import layer_of
from megawatt.graph.rules.weight_slices import ALIGNMENT, split_of
from megawatt.runtime.ir import VIEWS, Value

_RESHAPES = ("flatten", "reshape", "squeeze", "unflatten", "unsqueeze")
_Parts = dict[Value, tuple[range, bool]]  # for each view its columns, and whether its heads come before its tokens


def split_in_three(rewriter: Rewriter, node: Value) -> None:
    """Follows the layer's views, however they are spelled, by their strides."""
    if (layer := layer_of(rewriter, node)) is None or node.ndim != 3 or not node.requires_grad:
        return
    parts = _parts_among_views(node, node, torch.empty(node.shape, device="meta")) or {}
    order = sorted(parts, key=lambda view: parts[view][0].start)
    columns, sizes = [parts[view][0] for view in order], [len(parts[view][0]) for view in order]
    is_stored = rewriter.is_weight(layer.weight) or weight_casts.is_cast(layer.weight)
    if len(order) != 3 or [*itertools.chain(*columns)] != [*range(node.shape[2])] or not is_stored:
        return
    if any(size % ALIGNMENT for size in sizes) or is_returned(node):
        return
    weights = split_of(rewriter, node, layer.weight, sizes, 0)
    biases = split_of(rewriter, node, layer.bias, sizes, 0) if layer.bias else [None] * 3
    made = []
    for view, size, weight, bias in zip(order, sizes, weights, biases, strict=True):
        part = rewriter.insert(node, F.linear, layer.x, weight, bias, shape=(*node.shape[:2], size))
        if view.ndim == 4:
            heads = size // view.shape[3], view.shape[3]
            part = rewriter.insert(node, Tensor.unflatten, part, 2, heads, shape=(*node.shape[:2], *heads))
        made.append(transposed(rewriter, node, part, 1, 2) if parts[view][1] else part)
    for view, part in zip(order, made, strict=True):
        rewriter.replace(view, part)


def _parts_among_views(whole: Value, value: Value, view: Tensor) -> _Parts | None:
    """Returns the first views of some of the columns on every path from `value`, or None if a path has none."""
    if value.is_tensor and (found := _columns_of(view, whole.shape)) and len(found[0]) < whole.shape[2]:
        return {value: found}
    parts: _Parts = {}
    for reader in value.readers:
        if (further := _view_by(reader, value, view)) is None:
            return None
        if (within := _parts_among_views(whole, reader, further)) is None:
            return None
        parts |= within
    return parts


def _view_by(reader: Value, value: Value, view: Tensor) -> Tensor | None:
    if reader.kind in _RESHAPES and reader.args[0] is value:
        result = view.reshape(reader.shape)
    elif reader.kind in VIEWS - {"data", "detach"} | {"item"} and reader.reads == [value] and reader.args[0] is value:
        result = reader.target(view, *reader.args[1:], **reader.kwargs)
    else:
        return None
    return result if not isinstance(result, Tensor) or result._base is not None or result is view else None


def _columns_of(view: Tensor, shape: torch.Size) -> tuple[range, bool] | None:
    """Returns the columns of a contiguous tensor that a view has, if it has them as [B, S, N] or as heads."""
    batch, length, width = shape
    for swaps in (False, True)[: view.ndim - 2] if view.ndim in (3, 4) else ():
        x = view.transpose(1, 2) if swaps else view
        strides = length * width, width, *x.shape[3:], 1
        is_laid_out = all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True))
        if is_laid_out and x.shape[:2] == (batch, length):
            return range(start := int(x.storage_offset()), start + x.shape[2:].numel()), swaps
    return None
