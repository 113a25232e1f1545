"""The rules for convolutions and GroupNorm. Images go channels-last at their first convolution, and stay so."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.graph.rewriter import (
    CASTS,
    Chain,
    Rewriter,
    before_reshapes,
    before_widening,
    is_float,
    is_float_of_shape,
    only_user,
    operands,
    single_use,
)
from megawatt.ops.conv.conv2d import add_bias_residual, channels_last, conv_by_im2col, conv_upsampled, upsample_2x
from megawatt.ops.conv.op import Convolution, convolve
from megawatt.ops.group_norm.op import GroupNormOptions, GroupNormTerms, run_group_norm
from megawatt.ops.matmul.op import linear
from megawatt.ops.precision import cast_for_matmul
from megawatt.runtime.device import is_hopper, why_no_kernel
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.ir import Program, Value
from megawatt.runtime.private import fp32_precision

CONV1D = "fused_conv1d"  # the kind of a node that holds a `Convolution`
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_FILTERS_PER_PIXEL = 2  # from which im2col pays; the best of 0.5, 2 and 8 for the SD 1.5 U-Net on an H200
_MIN_PIXELS_PER_FILTER = 128  # from which summing a weight's taps costs less than it saves


def group_norm(rewriter: Rewriter, node: Value) -> None:
    """Fuses a GroupNorm with a conv's bias and an embedding before it, and a scale, shift and activation after."""
    x, groups, weight, bias, eps = node.bind_arguments(input=None, num_groups=None, weight=None, bias=None, eps=1e-5)
    chain, embedding = Chain(node), None
    x = before_reshapes(x)
    for main, other in operands(single_use(x, "add"), "add"):
        if embedding is None and is_float_of_shape(main, x) and is_per_channel(other, x):
            x, embedding = main, other
    chain.reshapes()
    scale, shift = (chain.operand(name, lambda other: is_per_channel(other, chain.end)) for name in ("mul", "add"))
    kind, conv = chain.activation() or "identity", single_use(x, *_CONVOLUTIONS)
    chain.reshapes()
    terms = GroupNormTerms(None, embedding, weight, bias, scale, shift)
    options = GroupNormOptions(groups, eps, kind, _dtype_for_users(chain.end))
    if conv is not None and conv.kind == "conv1d" and _fuse_conv1d(rewriter, chain, conv, terms, options):
        return
    if conv is not None and conv.ndim == conv.reads[1].ndim:  # it has a batch axis
        conv_input, conv_weight, conv_bias, *geometry = arguments_of(conv)
        conv.args, conv.kwargs = (conv_input, conv_weight, None, *geometry), {}
        terms = terms._replace(conv_bias=conv_bias)
    rewriter.fuse([chain.end], _run_norm, x, terms, options, chain.end.shape)


def conv1d(rewriter: Rewriter, node: Value) -> None:
    """Fuses a 1-D convolution that no norm follows."""
    _fuse_conv1d(rewriter, Chain(node), node, GroupNormTerms(), None)


def conv2d(rewriter: Rewriter, node: Value) -> None:
    """Runs a 2-D convolution channels-last, with its bias, a residual and a constant divisor in one pass after it."""
    x, weight, bias, *geometry = arguments_of(node)
    if x.ndim != 4 or not gains_from_channels_last(node):
        return
    chain = Chain(node)
    residual = chain.operand("add", chain.matches_end)
    stride, padding, _, groups = geometry
    if weight.shape[2:] == (1, 1) and (stride, padding, groups) == ((1, 1), (0, 0), 1) and not x.shape[1] % 8:
        rewriter.fuse([chain.end], _run_pointwise, x, weight, bias, residual)
    else:
        divisor = chain.operand("div", lambda other: isinstance(other, int | float) and other != 0) or 1
        is_fixed = weight.is_input and not node.requires_grad
        if is_fixed and _gains_from_transposing(node):
            rewriter.fuse([chain.end], _run_upsampling_conv2d, x.args[0], weight, bias, residual, 1 / divisor)
            return
        uses_im2col = is_fixed and _gains_from_im2col(node)
        if is_fixed and not uses_im2col:  # a node of its own, which a side stream can take
            with rewriter.graph.inserting_before(node):
                weight = rewriter.graph.call(channels_last, (weight,), like=weight)
        rewriter.fuse([chain.end], _run_conv2d, x, weight, geometry, uses_im2col, bias, residual, 1 / divisor)


def upsample(rewriter: Rewriter, node: Value) -> None:
    """Replaces a nearest-neighbour 2x upsampling by our channels-last kernel."""
    x, options, chain = node.args[0], node.kwargs, Chain(node)
    if (narrow := before_widening(x)) is not x and (cast := only_user(node, *CASTS)) and cast.dtype == narrow.dtype:
        x, chain.end = narrow, cast if cast.device == node.device else node
    twice = x.ndim == 4 and node.shape[2:] == (2 * x.shape[2], 2 * x.shape[3])
    is_nearest = options.get("mode") in ("nearest", "nearest-exact")
    exact = twice and is_nearest and options.get("scale_factor") in (None, 2, (2, 2))
    if exact and x.dtype == chain.end.dtype and not node.requires_grad and gains_from_channels_last(x):
        rewriter.fuse([chain.end], upsample_2x, x)


def image_weights(program: Program) -> list[int]:
    """Returns the indices of the held weights that a call transposes unless they are already channels-last."""
    weights = {node.args[0] for node in program.nodes if node.target is channels_last}
    return [at for at, value in enumerate(program.held) if value in weights]


def arguments_of(conv: Value) -> tuple[Any, ...]:
    return conv.bind_arguments(input=None, weight=None, bias=None, stride=1, padding=0, dilation=1, groups=1)


def _fuse_conv1d(
    rewriter: Rewriter, chain: Chain, conv: Value, terms: GroupNormTerms, norm: GroupNormOptions | None
) -> bool:
    """Fuses a 1-D convolution with its norm, if any, and with the FiLM or residual that may follow.

    Returns False, and changes nothing, for one that has dilation, groups or output padding.
    """
    transposed = conv.kind == "conv_transpose1d"
    plain = {"output_padding": 0, "groups": 1, "dilation": 1} if transposed else {"dilation": 1, "groups": 1}
    x, weight, bias, *numbers = conv.bind_arguments(input=None, weight=None, bias=None, stride=1, padding=0, **plain)
    stride, padding, *rest = (n[0] if isinstance(n, tuple | list) else n for n in numbers)
    if x.ndim != 3 or not isinstance(padding, int) or rest != list(plain.values()):
        return False

    def fits(other: Any) -> bool:
        return is_float(other, x) and other.dtype == chain.end.dtype and chain.end.shape == conv.shape

    after = chain.operand("mul", fits), chain.operand("add", fits)
    whole = Convolution(x, weight, (stride,), (padding,), terms._replace(conv_bias=bias), norm, after, transposed)
    rewriter.fuse([chain.end], _run_conv1d, whole, conv.shape, chain.end.shape).note(kind=CONV1D)
    return True


def is_per_channel(other: Any, x: Value) -> bool:
    return is_float(other, x) and other.ndim == x.ndim > 2 and other.shape[2:].numel() == 1


def _dtype_for_users(value: Value) -> torch.dtype:
    """Returns the next convolution's dtype, if any, since autocast widens a norm's result only to narrow it again."""
    return (only_user(value, *_CONVOLUTIONS) or value).dtype


def gains_from_channels_last(x: Value) -> bool:
    """Returns whether tensor cores will run the convolution, and no forced reference rules out our layout kernel."""
    tf32 = fp32_precision("cuda", "conv") == "tf32"
    gains = x.dtype.itemsize == 2 or tf32 or x.device.type == "cpu"
    return gains and forced_backend("conv_group_norm") != "reference"


def _gains_from_transposing(conv: Value) -> bool:
    """Returns whether this is a 3 x 3 convolution of an image that was upsampled only for it, and far outweighs it."""
    x, weight, _, *geometry = arguments_of(conv)
    is_plain = (
        weight.shape[2:] == (3, 3)
        and geometry == [(1, 1), (1, 1), (1, 1), 1]
        and not any(n % 32 for n in weight.shape[:2])
    )
    # In TF32, cuDNN 9.19 on an H200 is twice as slow at some transposed convolutions.
    is_large = conv.dtype.itemsize == 2 and x.shape.numel() >= _MIN_PIXELS_PER_FILTER * weight.shape[:2].numel()
    return (
        x.target is upsample_2x
        and len(x.users) == 1
        and is_plain
        and is_large
        and is_hopper(torch.empty(0, device=x.device))
    )


def _gains_from_im2col(conv: Value) -> bool:
    """Returns whether there are so few pixels that im2col moves fewer bytes than transposing the weight."""
    _, weight, _, stride, padding, dilation, groups = arguments_of(conv)
    pairs = stride, padding, dilation, tuple(weight.shape[2:])
    is_square = all(isinstance(pair, tuple) and len(pair) == 2 and pair[0] == pair[1] for pair in pairs)
    is_plain = is_square and dilation[0] == groups == 1 and conv.dtype.itemsize == 2 and not weight.shape[1] % 8
    return is_plain and _FILTERS_PER_PIXEL * conv.shape.numel() <= weight.shape[0] ** 2


def _as_rows(terms: GroupNormTerms, shape: Sequence[int]) -> GroupNormTerms:
    """Reshapes to [N, C] the terms that came shaped to broadcast over the positions."""
    spread = {name: term for name in ("embedding", "scale", "shift") if (term := getattr(terms, name)) is not None}
    return terms._replace(**{name: term.flatten(1).expand(shape[:2]) for name, term in spread.items()})


def _run_norm(x: Tensor, terms: GroupNormTerms, options: GroupNormOptions, shape: torch.Size) -> Tensor:
    y = run_group_norm(x, _as_rows(terms, x.shape), options)
    return y if y.shape == shape else y.reshape(shape)


def _run_conv1d(conv: Convolution, conv_shape: torch.Size, shape: torch.Size) -> Tensor:
    x, weight, bias = map(cast_for_matmul, (conv.x, conv.weight, conv.terms.conv_bias))
    after: Any = tuple(None if each is None else each.expand(conv_shape) for each in conv.after)
    terms = _as_rows(conv.terms._replace(conv_bias=bias), conv_shape)
    return convolve(conv._replace(x=x, weight=weight, terms=terms, after=after)).reshape(shape)


def _run_pointwise(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    added = None if residual is None else residual.permute(0, 2, 3, 1)
    return linear(x.permute(0, 2, 3, 1).contiguous(), weight.flatten(1), bias, residual=added).permute(0, 3, 1, 2)


def _run_conv2d(
    x: Tensor,
    weight: Tensor,
    geometry: Any,
    uses_im2col: bool,
    bias: Tensor | None,
    residual: Tensor | None,
    factor: float,
) -> Tensor:
    x = cast_for_matmul(x).contiguous(memory_format=torch.channels_last)
    if uses_im2col and weight.is_contiguous() and why_no_kernel(x) is None:
        (stride, _), (padding, _), _, _ = geometry  # each is the same along both axes
        y = conv_by_im2col(x, weight, stride, padding)
    else:
        y = F.conv2d(x, weight, None, *geometry)
    return _with_epilogue(y, bias, residual, factor)


def _run_upsampling_conv2d(x: Tensor, weight: Tensor, *epilogue: Any) -> Tensor:
    return _with_epilogue(conv_upsampled(cast_for_matmul(x), weight), *epilogue)


def _with_epilogue(y: Tensor, bias: Tensor | None, residual: Tensor | None, factor: float) -> Tensor:
    return y if bias is None and residual is None and factor == 1 else add_bias_residual(y, bias, residual, factor)
