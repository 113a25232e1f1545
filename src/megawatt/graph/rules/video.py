"""The rules for 3-D convolutions, which stay cuDNN's. Clips go channels-last at the first one, and stay so."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.graph.rewriter import Chain, Rewriter, is_float, only_user, operands, single_use
from megawatt.graph.rules import channel_norms
from megawatt.graph.rules.convolutions import arguments_of, gains_from_channels_last
from megawatt.graph.rules.frames import PaddedClip, Run, copies_of, frames_of, padded_clip
from megawatt.ops.conv.conv3d import Geometry, conv3d, gains_from_pairs
from megawatt.ops.conv.frames import FrameTerms, prepare_frames
from megawatt.ops.conv.options import FrameOptions, Padding
from megawatt.runtime.ir import Value, upstream, values_in


def conv_input(rewriter: Rewriter, conv: Value) -> None:
    """Makes a convolution's input in one pass: from the bias of the convolution before it, to its own padding."""
    padded, weight, bias, *_ = arguments_of(conv)
    if (geometry := _geometry_of(conv)) is None:
        return
    found = padded_clip(padded)
    clip, cached, pad, frames = found
    tail, is_shared = _tail_of(found, padded, conv)
    x, terms, options = clip.source, FrameTerms(), FrameOptions(conv.dtype)
    if not is_shared and clip.length == x.shape[2]:
        x, terms, options = channel_norms.ending_at(rewriter, x, options)
    if not all(is_float(each, conv) for each in (x, *values_in(cached))):
        return
    in_time, in_height, in_width = geometry.padding
    if pad.mode == "constant":  # the convolution pads with zeros for free
        in_height, in_width, pad = in_height + pad.height, in_width + pad.width, Padding(pad.zeros, pad.front, pad.back)
    with rewriter.graph.inserting_before(conv):
        # A lone frame, such as an image, is convolved only with the taps that do not meet zeros.
        if pad.zeros and len(frames) == weight.shape[2] and (in_time, geometry.dilation[0]) == (0, 1):
            dropped = min(pad.zeros, len(frames) - (tail.shape[2] if tail else 0))
            pad, taps = pad._replace(zeros=pad.zeros - dropped), len(frames) - dropped
            shape = torch.Size([*weight.shape[:2], taps, *weight.shape[3:]])
            weight = rewriter.graph.call(torch.narrow, (weight, 2, dropped, taps), like=weight).note(shape=shape)
        if in_width and not (pad.height or pad.width) and gains_from_pairs(x, weight.shape, geometry):
            in_width, pad = 0, pad._replace(width=in_width, mode="constant")
        prepared = rewriter.graph.call(torch.clone, (padded,), like=padded, scope=conv.scope)
    conv.args, conv.kwargs = (prepared, weight, bias, *geometry._replace(padding=(in_time, in_height, in_width))), {}
    if (x, cached, pad, clip.length) == (clip.source, None, Padding(), x.shape[2]):
        rewriter.replace(prepared, x)
        return
    outputs, options = [prepared], options._replace(padding=pad)
    if tail is not None:
        outputs, options = [prepared, tail], options._replace(tail=tail.shape[2], tail_dtype=tail.dtype)
    if x is not clip.source and x not in upstream(values_in((cached, terms))):
        x, terms, total = _with_sum(rewriter, x, clip.source, terms)
        if total is not None:
            outputs, options = [*outputs, total], options._replace(sum_dtype=total.dtype)
    rewriter.fuse(outputs, _run_prepare, clip._replace(source=x), cached, terms, options)


def convolution(rewriter: Rewriter, conv: Value) -> None:
    """Runs a convolution channels-last. A bias and a residual that no other rule has taken are one pass after it."""
    x, weight, bias, *_ = arguments_of(conv)
    if (geometry := _geometry_of(conv)) is not None:
        chain = Chain(conv)
        residual = chain.operand("add", lambda other: chain.matches_end(other) and not other.requires_grad)
        rewriter.fuse([chain.end], _run_conv3d, x, weight, geometry, FrameTerms(bias, residual))


def shuffle(rewriter: Rewriter, node: Value) -> None:
    """Has a reshape that merges axes into a clip, as depth-to-space does, write its copy channels-last."""
    source = node
    while source.kind in ("reshape", "flatten") and (source is node or len(source.users) == 1):
        source = source.args[0]
    if node.ndim != 5 or source.ndim <= 5 or not _is_ours(node) or not _splits(node.shape, source.shape):
        return
    if not any(each.kind == "conv3d" for each in upstream([source])):
        return
    if single_use(source, "stack"):
        parts, axis = source.bind_arguments(tensors=None, dim=0)
        rewriter.fuse([node], _run_stack, parts, axis, source.shape, node.shape, node.dtype)
    elif source.kind == "permute":
        rewriter.fuse([node], _run_merge, source, node.shape)


def repeated_channels(rewriter: Rewriter, node: Value) -> None:
    """Repeats a clip's channels, for the shortcut around an upsampler, without leaving channels-last."""
    x = node.args[0]
    if not _is_ours(node) or x.ndim != 5 or len(node.reads) > 1 or not x.shape[1] < node.shape[1]:
        return
    count = node.shape[1] // x.shape[1]
    if node.shape.numel() != count * x.shape.numel():
        return
    if node.kind == "repeat":
        rewriter.fuse([node], torch.cat, [x] * count, 1)
    elif (reshape := only_user(node, "reshape")) and _is_merged(reshape):
        rewriter.fuse([reshape], _run_interleave, x.args[0] if single_use(x, "clone") else x, count, reshape.shape)


def _is_ours(node: Value) -> bool:
    return node.ndim == 5 and not node.requires_grad and gains_from_channels_last(node)


def _is_merged(value: Value) -> bool:
    """Returns whether only `shuffle`'s copy reads the value, which may then be a view of anything."""
    permuted = only_user(value, "permute")
    return permuted is not None and all(each.target is _run_merge for each in permuted.readers)


def _geometry_of(conv: Value) -> Geometry | None:
    """Returns a convolution's stride, padding, dilation and groups, or None if it stays stock's."""
    _, _, _, stride, padding, dilation, groups = arguments_of(conv)
    is_ours = _is_ours(conv) and not isinstance(padding, str)
    return Geometry(_triple(stride), _triple(padding), _triple(dilation), groups) if is_ours else None


def _triple(value: Any) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * (3 // len(values))


def _splits(shape: Sequence[int], finer: Sequence[int]) -> bool:
    """Returns whether `finer` only splits the axes of `shape`, so that a tensor of any strides has that view."""
    ends = {torch.Size(finer[:at]).numel() for at in range(len(finer) + 1)}
    return all(torch.Size(shape[:at]).numel() in ends for at in range(len(shape)))


def _tail_of(found: PaddedClip, padded: Value, conv: Value) -> tuple[Value | None, bool]:
    """Returns the copy of the last frames that is kept for the next chunk, and whether others read the clip too."""
    moved, tail, is_shared = copies_of(found.clip.source), None, False
    for value in moved:
        own = (conv,) if value is padded else (padded,) if padded.kind == "pad" and len(padded.users) == 1 else ()
        if all(reader in moved or reader in own for reader in value.readers):
            continue
        is_copy = value.kind in ("clone", "cat") and value not in upstream([padded]) and value is not moved[0]
        if tail is None and is_copy and frames_of(value) == found.frames[-value.shape[2] :]:
            tail = value
        else:
            is_shared = True
    return tail, is_shared


def _with_sum(rewriter: Rewriter, x: Value, end: Value, terms: FrameTerms) -> tuple[Value, FrameTerms, Value | None]:
    """Takes over the residual sum and the convolution's bias that make x, from which `end` is computed.

    Returns the new x and terms, and a node that now stands for the sum wherever it is read.
    """
    main, residual = x, None
    for own, other in operands(x, "add"):
        is_sum = own is not other and all(is_float(each, x) and each.shape == x.shape for each in (own, other))
        if is_sum and (residual is None or (len(own.users) == 1 and _convolution_behind(own) and own > main)):
            main, residual = own, other
    if (conv := _convolution_behind(main)) is not None and (main is x or len(main.users) == 1):
        conv_input, weight, bias, *geometry = arguments_of(conv)
        conv.args, conv.kwargs = (conv_input, weight, None, *geometry), {}
        terms = terms._replace(conv_bias=bias)
    if residual is None and terms.conv_bias is None:
        return x, terms, None
    terms = terms._replace(residual=residual)
    if not _is_read_elsewhere(x, end, upstream([end], [x])):
        return main, terms, None
    with rewriter.graph.inserting_after(x):
        total = rewriter.graph.call(torch.clone, (x,), like=x, scope=x.scope)
    x.replace_all_uses_with(total, lambda reader: reader is not total)
    return main, terms, total


def _is_read_elsewhere(x: Value, end: Value, before_end: set[Value]) -> bool:
    if x is end:
        return False
    return any(each not in before_end or _is_read_elsewhere(each, end, before_end) for each in x.readers)


def _convolution_behind(clip: Value) -> Value | None:
    """Returns the convolution that makes a clip, in 3-D or frame by frame."""
    if clip.kind == "conv3d":
        return clip
    order = clip.args[1:] if clip.kind == "permute" else ()
    if order not in ((0, 2, 1, 3, 4), ((0, 2, 1, 3, 4),)) or not (frames := single_use(clip.args[0], "reshape")):
        return None
    conv: Value | None = single_use(frames.args[0], "conv2d")
    return conv if conv is not None and conv.shape[1:] == frames.shape[2:] else None


def _run_prepare(clip: Run, cached: Run | None, terms: FrameTerms, options: FrameOptions) -> Any:
    x, before = (run and _narrowed(*run) for run in (clip, cached))
    assert x is not None
    rows = {name: _as_rows(getattr(terms, name), x) for name in ("scale", "shift")}
    results = prepare_frames(x, before, terms._replace(**rows), options)
    return results if len(results) > 1 else results[0]


def _narrowed(x: Any, start: int, length: int) -> Tensor:
    return x if length == x.shape[2] else x.narrow(2, start, length)  # type: ignore[no-any-return]


def _as_rows(term: Tensor | None, x: Tensor) -> Tensor | None:
    """Returns as [N, C] a term that came shaped to broadcast over the pixels."""
    return term if term is None or term.shape == x.shape else term.reshape(-1, x.shape[1])


def _run_conv3d(x: Tensor, weight: Tensor, geometry: Geometry, terms: FrameTerms) -> Tensor:
    y = conv3d(x, weight, geometry)
    is_bare = terms.conv_bias is None and terms.residual is None
    return y if is_bare else prepare_frames(y, None, terms, FrameOptions(y.dtype))[0]


def _run_merge(x: Tensor, shape: torch.Size) -> Tensor:
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last_3d)
    y.view(x.shape).copy_(x)
    return y


def _run_interleave(x: Tensor, count: int, shape: torch.Size) -> Tensor:
    """Returns a view of x, if the shape keeps the repeats on axes of their own."""
    return x.unsqueeze(2).expand(-1, -1, count, -1, -1, -1).reshape(shape)


def _run_stack(parts: Sequence[Tensor], axis: int, stacked: torch.Size, shape: torch.Size, dtype: Any) -> Tensor:
    y = torch.empty(shape, dtype=dtype, device=parts[0].device, memory_format=torch.channels_last_3d)
    for place, part in zip(y.view(stacked).unbind(axis), parts, strict=True):
        place.copy_(part)
    return y
