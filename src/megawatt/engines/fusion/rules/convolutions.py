"""Convolutions and GroupNorm. Images go channels-last at their first convolution, and stay so."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.engines.fusion.program import Program, Step, Value
from megawatt.engines.fusion.sheet import Chain, Sheet, before_reshapes, is_float
from megawatt.ops.conv.op import Convolution, convolve
from megawatt.ops.conv.planes import add_to_planes, double_planes
from megawatt.ops.group_norm.op import GroupOptions, Terms, normalized
from megawatt.ops.matmul.op import linear
from megawatt.ops.precision import for_product
from megawatt.runtime.backends import forced_backend

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")


def group_norm(sheet: Sheet, step: Step) -> None:
    """With a convolution's bias and an embedding before it, and a scale, a shift and an activation after."""
    x, groups, weight, bias, eps = step.bound(input=None, num_groups=None, weight=None, bias=None, eps=1e-5)
    chain, embedding = Chain(sheet, step), None
    x = before_reshapes(sheet, x, chain.steps)
    if (add := sheet.maker(x, "add")) is not None and not add.kwargs:
        for main, other in (add.args, add.args[::-1]):
            if embedding is None and is_float(main, x) and main.shape == x.shape and _is_per_channel(other, x):
                x, embedding = main, other
                chain.steps.append(add)
    chain.reshapes()
    scale, shift = (chain.operand(name, lambda other: _is_per_channel(other, chain.end)) for name in ("mul", "add"))
    kind, conv = chain.activation() or "identity", sheet.maker(x, *_CONVOLUTIONS)
    chain.reshapes()
    terms = Terms(None, embedding, weight, bias, scale, shift)
    options = GroupOptions(groups, eps, kind, _dtype_for_users(sheet, chain.end))
    if conv is not None and conv.name == "conv1d" and (parts := _line_parts(conv)) is not None:
        chain.steps.append(conv)
        _fuse_line(chain, conv, parts, terms, options)
        return
    if conv is not None and conv.out.ndim == conv.reads[1].ndim:  # it has a batch axis
        arguments = _arguments(conv)
        conv.args, conv.kwargs, terms = (
            (*arguments[:2], None, *arguments[3:]),
            {},
            terms._replace(conv_bias=arguments[2]),
        )
    sheet.fuse(chain.steps, _run_norm, x, terms, options, chain.end.shape, outputs=[chain.end])


def line(sheet: Sheet, step: Step) -> None:
    """A 1-D convolution that has no norm."""
    if (parts := _line_parts(step)) is not None:
        _fuse_line(Chain(sheet, step), step, parts, Terms(), None)


def planes(sheet: Sheet, step: Step) -> None:
    """A 2-D convolution, with its bias, a residual and a constant divisor in one pass after it."""
    x, weight, bias, *geometry = _arguments(step)
    if x.ndim != 4 or not _gains_from_channels_last(step.out):
        return
    chain = Chain(sheet, step)
    residual = chain.operand("add", chain.is_twin)
    stride, padding, _, groups = geometry
    if weight.shape[2:] == (1, 1) and (stride, padding, groups) == ((1, 1), (0, 0), 1) and not x.shape[1] % 8:
        sheet.fuse(chain.steps, _run_pointwise, x, weight, bias, residual, outputs=[chain.end])
    else:
        divisor = chain.operand("div", lambda other: isinstance(other, int | float) and other != 0) or 1
        sheet.fuse(chain.steps, _run_planes, x, weight, geometry, bias, residual, 1 / divisor, outputs=[chain.end])


def doubling(sheet: Sheet, step: Step) -> None:
    x, options = step.args[0], step.kwargs
    twice = x.ndim == 4 and step.out.shape[2:] == (2 * x.shape[2], 2 * x.shape[3])
    exact = twice and options.get("mode") == "nearest" and options.get("scale_factor") in (None, 2, (2, 2))
    if exact and x.dtype == step.out.dtype and not step.out.requires_grad and _gains_from_channels_last(x):
        sheet.fuse([step], double_planes, x, outputs=[step.out])


def image_weights(program: Program) -> list[Tensor]:
    """Those that cuDNN transposes in every call, unless they are channels-last too."""
    weights = (step.args[1].held for step in program.steps if step.function is _run_planes)
    return [weight for weight in weights if weight is not None]


def _arguments(conv: Step) -> tuple[Any, ...]:
    return conv.bound(input=None, weight=None, bias=None, stride=1, padding=0, dilation=1, groups=1)


def _line_parts(conv: Step) -> tuple[Any, ...] | None:
    """x, the weight, the bias, the stride and the padding, if it needs no more."""
    defaults = {"output_padding": 0} if conv.name == "conv_transpose1d" else {}
    defaults |= {"groups": 1, "dilation": 1} if defaults else {"dilation": 1, "groups": 1}
    x, weight, bias, *numbers = conv.bound(input=None, weight=None, bias=None, stride=1, padding=0, **defaults)
    stride, padding, *rest = (n[0] if isinstance(n, tuple | list) else n for n in numbers)
    plain = x.ndim == 3 and isinstance(padding, int) and rest == list(defaults.values())
    return (x, weight, bias, stride, padding) if plain else None


def _fuse_line(chain: Chain, conv: Step, parts: Sequence[Any], terms: Terms, norm: GroupOptions | None) -> None:
    """FiLM or a residual may follow."""
    x, weight, bias, stride, padding = parts

    def fits(other: Any) -> bool:
        return is_float(other, x) and other.dtype == chain.end.dtype and chain.end.shape == conv.out.shape

    after = chain.operand("mul", fits), chain.operand("add", fits)
    transposed = conv.name == "conv_transpose1d"
    whole = Convolution(x, weight, (stride,), (padding,), terms._replace(conv_bias=bias), norm, after, transposed)
    chain.sheet.fuse(chain.steps, _run_line, whole, conv.out.shape, chain.end.shape, outputs=[chain.end])


def _is_per_channel(other: Any, x: Value) -> bool:
    return is_float(other, x) and other.ndim == x.ndim > 2 and other.shape[2:].numel() == 1


def _dtype_for_users(sheet: Sheet, value: Value) -> torch.dtype:
    """Autocast widens a norm's result, and then narrows it again for the convolution."""
    user = sheet.user(value, *_CONVOLUTIONS)
    return value.dtype if user is None else user.out.dtype


def _gains_from_channels_last(x: Value) -> bool:
    """Tensor cores want it. It also takes a kernel of ours, which a forced reference rules out."""
    tf32 = torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"
    return (x.dtype.itemsize == 2 or tf32 or x.device.type == "cpu") and forced_backend(
        "conv_group_norm"
    ) != "reference"


def _as_rows(terms: Terms, shape: Sequence[int]) -> Terms:
    """Those that came shaped to broadcast over the positions, as [N, C]."""
    spread = {name: term for name in ("embedding", "scale", "shift") if (term := getattr(terms, name)) is not None}
    return terms._replace(**{name: term.flatten(1).expand(shape[:2]) for name, term in spread.items()})


def _run_norm(x: Tensor, terms: Terms, options: GroupOptions, shape: torch.Size) -> Tensor:
    y = normalized(x, _as_rows(terms, x.shape), options)
    return y if y.shape == shape else y.reshape(shape)


def _run_line(conv: Convolution, own_shape: torch.Size, shape: torch.Size) -> Tensor:
    x, weight, bias = map(for_product, (conv.x, conv.weight, conv.terms.conv_bias))
    after: Any = tuple(None if each is None else each.expand(own_shape) for each in conv.after)
    terms = _as_rows(conv.terms._replace(conv_bias=bias), own_shape)
    return convolve(conv._replace(x=x, weight=weight, terms=terms, after=after)).reshape(shape)


def _run_pointwise(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    added = None if residual is None else residual.permute(0, 2, 3, 1)
    return linear(x.permute(0, 2, 3, 1).contiguous(), weight.flatten(1), bias, residual=added).permute(0, 3, 1, 2)


def _run_planes(x: Tensor, weight: Tensor, geometry: Any, bias: Any, residual: Any, factor: float) -> Tensor:
    y = F.conv2d(for_product(x).contiguous(memory_format=torch.channels_last), weight, None, *geometry)
    return y if bias is None and residual is None and factor == 1 else add_to_planes(y, bias, residual, factor)
