"""The rules that drop a denoiser's needless copies, or restate them in a form that later rules know."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.graph.rewriter import Chain, Rewriter, is_float, is_returned
from megawatt.graph.rules.attention import heads_of
from megawatt.graph.rules.columns import CATS, indexed, parts_of, slice_of
from megawatt.graph.rules.rope import swaps_heads_and_tokens
from megawatt.ops.precision import matmul_dtype
from megawatt.runtime.ir import Value

_FEW_CHANNELS = 8


def type_as(rewriter: Rewriter, node: Value) -> None:
    """Restates `x.type_as(other)` without `other`, which would otherwise count as read."""
    if node.args[0].device == node.device:
        rewriter.restate(node, Tensor.to, node.args[0], node.dtype)


def factory(rewriter: Rewriter, node: Value) -> None:
    """Restates `x.new_empty(...)` and its like without x, which would otherwise count as read."""
    options = dict(node.kwargs) | {"dtype": node.dtype, "device": node.device}
    rewriter.restate(node, getattr(torch, node.kind.removeprefix("new_")), *node.args[1:], **options)


def swapaxes(rewriter: Rewriter, node: Value) -> None:
    if not node.kwargs:
        rewriter.restate(node, Tensor.transpose, *node.args)


def rejoined(rewriter: Rewriter, node: Value) -> None:
    """Drops a concatenation of the slices that make up one tensor, as between Flux's single blocks."""
    for axis in range(node.ndim):
        if (slices := [slice_of(part, axis) for part in parts_of(node, *CATS, axis=axis)]) and not is_returned(node):
            wholes, ranges = zip(*slices, strict=True)
            is_one = len(set(wholes)) == 1 and wholes[0] is not None and wholes[0].shape == node.shape
            if is_one and [*itertools.chain(*ranges)] == [*range(node.shape[axis])]:
                rewriter.replace(node, wholes[0])


def repeated_once(rewriter: Rewriter, node: Value) -> None:
    x, repeats, *_ = node.bind_arguments(input=None, repeats=None, dim=None, output_size=None)
    if repeats == 1 and x.shape == node.shape and not is_returned(node):
        rewriter.replace(node, x)


def repeated_heads(rewriter: Rewriter, node: Value) -> None:
    """Has attention share the heads of k and v that a model repeats for it, which is GQA."""
    q, *others = heads_of(node)
    found = [x for each in others if each.shape[:2] == q.shape[:2] and each.ndim == 4 and (x := _before_repeats(each))]
    # In fp32, PyTorch's fused kernels take no GQA.
    counts = {x.shape[axis] for x, axis in found}
    if len(found) == 2 and len(counts) == 1 and not node.is_random and node.dtype.itemsize == 2:
        k, v = (x if axis == 1 else transposed(rewriter, node, x, 1, 2) for x, axis in found)
        options = {name: x for name, x in node.kwargs.items() if name not in ("query", "key", "value")}
        rewriter.restate(node, node.target, q, k, v, *node.args[3:], **options | {"enable_gqa": True})


def transposed(rewriter: Rewriter, before: Value, x: Value, first: int, second: int) -> Value:
    shape = list(x.shape)
    shape[first], shape[second] = shape[second], shape[first]
    return rewriter.insert(before, Tensor.transpose, x, first, second, shape=shape, dtype=x.dtype)


def interleaving_writes(rewriter: Rewriter, node: Value) -> None:
    """Restates writes into a tensor's even and odd columns, as Wan's rotation makes, as a stack."""
    last, width = _write_at(node, -1), node.shape[-1] if node.ndim else 0
    if last is None or len(last[0].users) > 1 or (first := _write_at(last[0], -1)) is None or first[0].requires_grad:
        return
    sources = {columns: source for _, columns, source in (first, last)}
    even, odd = sources.get(range(0, width, 2)), sources.get(range(1, width, 2))
    if even and odd and (even.shape, even.dtype) == (odd.shape, odd.dtype):
        pairs = rewriter.insert(node, torch.stack, [even, odd], -1, shape=(*even.shape, 2), dtype=even.dtype)
        rewriter.restate(
            node, Tensor.to, rewriter.insert(node, Tensor.flatten, pairs, -2, dtype=even.dtype), node.dtype
        )


def written_tokens(rewriter: Rewriter, node: Value) -> None:
    """Restates a write into the first or last tokens of some heads, as CogVideoX's rotation makes, as a join."""
    for axis in (1, 2) if node.ndim == 4 else ():
        if (found := _write_at(node, axis)) is None:
            continue
        (target, tokens, source), length = found, node.shape[axis]
        rest = range(tokens.start) if tokens.start else range(tokens.stop, length)
        if rest and tokens.step == 1 and len(rest) + len(tokens) == length and source.dtype == node.dtype:
            index = *[slice(None)] * axis, slice(rest.start, rest.stop)
            kept = rewriter.insert(node, Tensor.__getitem__, target, index, shape=_resized(node, axis, len(rest)))
            rewriter.restate(node, torch.cat, [kept, source] if tokens.start else [source, kept], axis)
            return


def patch_embedding(rewriter: Rewriter, node: Value) -> None:
    """Restates a convolution of separate patches as a linear layer, whose tokens then need no transposing."""
    layer, chain = _convolution_of_patches(node, 3), Chain(node)
    if layer is None or not chain.take("flatten"):
        return
    if chain.end.shape == (*node.shape[:2], node.shape[2:].numel()) and chain.take("transpose"):
        axes = chain.end.bind_arguments(input=None, dim0=None, dim1=None)[1:]
        if {axis % 3 for axis in axes} == {1, 2}:
            rewriter.fuse([chain.end], _embed_patches, *layer)


def image_patches(rewriter: Rewriter, node: Value) -> None:
    """Restates a convolution of an image's separate patches as a linear layer. cuDNN is slow with so few channels."""
    if (layer := _convolution_of_patches(node, 2)) is not None and layer[0].shape[1] < _FEW_CHANNELS:
        rewriter.fuse([node], _embed_image, *layer)


def _convolution_of_patches(node: Value, axes: int) -> tuple[Value, Value, Value | None] | None:
    """Returns the input, weight and bias of a convolution over `axes` axes, if its windows tile the input exactly."""
    x, weight, bias, stride, *others = node.bind_arguments(
        input=None, weight=None, bias=None, stride=None, padding=None, dilation=None, groups=None
    )
    if x.ndim != 2 + axes or stride != tuple(weight.shape[2:]) or others != [(0,) * axes, (1,) * axes, 1]:
        return None
    is_tiled = all(size == n * step for size, n, step in zip(x.shape[2:], node.shape[2:], stride, strict=True))
    return (x, weight, bias) if is_tiled else None


def _before_repeats(heads: Value) -> tuple[Value, int] | None:
    """Returns x and its axis of heads, if the heads [B, H * n, S, D] repeat each of its own n times."""
    repeated, axis = (heads.args[0], 2) if swaps_heads_and_tokens(heads) else (heads, 1)
    if repeated.kind == "repeat_interleave":
        x, repeats, dim, _ = repeated.bind_arguments(input=None, repeats=None, dim=None, output_size=None)
        return (x, axis) if isinstance(repeats, int) and dim in (axis, axis - 4) else None
    if repeated.kind not in ("flatten", "reshape"):
        return None
    groups = repeated.args[0]
    single = groups.args[0] if groups.kind in ("repeat", "expand") and groups.ndim == 5 else None
    x = single.args[0] if single and _adds_an_axis(single) else None
    if not (x and single):
        return None
    has_groups = single.shape == _resized(groups, axis + 1, 1) == (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :])
    is_flattened = repeated.shape == _resized(x, axis, groups.shape[axis : axis + 2].numel())
    return (x, axis) if has_groups and is_flattened else None


def _adds_an_axis(value: Value) -> bool:
    index = value.args[1] if value.kind == "__getitem__" and isinstance(value.args[1], tuple) else [0]
    return value.kind == "unsqueeze" or all(part in (None, ..., slice(None)) for part in index)


def _write_at(node: Any, axis: int) -> tuple[Value, range, Value] | None:
    """Matches `target[index] = source` for a slice of one axis. Returns the target, the slice and the source."""
    if getattr(node.target, "args", None) != (Tensor.__setitem__,):  # the tracer runs it on a copy
        return None
    target, index, source = node.args
    places = indexed(index, target, axis)
    fits = is_float(source, node) and source.shape == _resized(target, axis, len(places or ()))
    return (target, places, source) if places and fits else None


def _resized(x: Value, axis: int, size: int) -> tuple[int, ...]:
    return tuple(size if at == axis % x.ndim else n for at, n in enumerate(x.shape))


def _embed_patches(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    sizes = [n for size, step in zip(x.shape[2:], weight.shape[2:], strict=True) for n in (size // step, step)]
    end = 2 + len(sizes)
    patches = x.reshape(*x.shape[:2], *sizes).permute(0, *range(2, end, 2), 1, *range(3, end, 2))
    rows = patches.to(matmul_dtype(x), memory_format=torch.contiguous_format).reshape(len(x), -1, weight[0].numel())
    return F.linear(rows, weight.flatten(1), bias)


def _embed_image(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns the convolution's result, channels-last."""
    tokens = _embed_patches(x, weight, bias)
    return tokens.view(len(x), x.shape[2] // weight.shape[2], -1, len(weight)).permute(0, 3, 1, 2)
