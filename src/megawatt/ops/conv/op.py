"""conv_group_norm: validation, autograd and the choice of backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.conv.reference import CONVOLUTIONS
from megawatt.ops.conv.sm90 import Conv1dShape
from megawatt.ops.group_norm import op as group_norm
from megawatt.ops.group_norm.op import GroupNormTerms, GroupOptions
from megawatt.ops.precision import cast_for_matmul
from megawatt.ops.validate import check_count, check_tensor
from megawatt.runtime.autograd import KernelOp, needs_gradient
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.cuda import why_no_hopper
from megawatt.runtime.device import why_no_kernel
from megawatt.runtime.modes import launches_are_free
from megawatt.runtime.semaphores import semaphores_for

# Up to here the product only streams its weights, and cuDNN's takes several kernels. Past it, ours reads them again
# for each 16 columns.
_FEW_COLUMNS = 128


class Convolution(NamedTuple):
    x: Tensor
    weight: Tensor
    stride: Sequence[int]
    padding: Sequence[int]
    terms: GroupNormTerms
    norm: GroupOptions | None
    # The result is multiplied by the first, and gets the second added. Each is [N, C, L].
    after: tuple[Tensor | None, Tensor | None] = None, None
    transposed: bool = False  # in 1-D only

    @property
    def length(self) -> int:
        """Of the output's last axis."""
        length, taps, stride, padding = self.x.shape[-1], self.weight.shape[-1], self.stride[-1], self.padding[-1]
        if self.transposed:
            return (length - 1) * stride - 2 * padding + taps
        return (length + 2 * padding - taps) // stride + 1


class Conv1dOptions(NamedTuple):
    """Of the 1-D kernel. No `groups` means no norm."""

    groups: int
    eps: float
    activation: str
    dtype: torch.dtype
    stride: int
    padding: int
    length: int
    transposed: bool
    trains: bool
    on_hopper: bool


def conv_group_norm(
    x: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    eps: float = 1e-5,
    activation: str | None = None,
) -> Tensor:
    """activation(GroupNorm(conv(x))), for x [N, C, ...] with one to three axes of positions.

    In 1-D it is one kernel. Otherwise the convolution is cuDNN's, and its bias folds into the norm's pass.
    """
    x, conv_weight, conv_bias = map(cast_for_matmul, (x, conv_weight, conv_bias))
    check_tensor("x", x)
    if x.ndim not in CONVOLUTIONS:
        raise ValueError(f"x must have shape [N, C] and then one to three more sizes, got {list(x.shape)}")
    check_tensor("conv_weight", conv_weight, beside=x, dtypes=(x.dtype,))
    if conv_weight.ndim != x.ndim or conv_weight.shape[1] != x.shape[1] or conv_weight.numel() == 0:
        shape = f"[out, {x.shape[1]}{', taps' * (x.ndim - 2)}]"
        raise ValueError(f"conv_weight must have shape {shape}, and no empty axis, got {list(conv_weight.shape)}")
    if conv_bias is not None:
        check_tensor("conv_bias", conv_bias, beside=x, shape=conv_weight.shape[:1], dtypes=(x.dtype,))
    stride, padding = _per_axis("stride", stride, x, 1), _per_axis("padding", padding, x, 0)
    if any(x.shape[2 + at] + 2 * padding[at] < conv_weight.shape[2 + at] for at in range(x.ndim - 2)):
        raise ValueError(f"x, padded, must be no smaller than {list(conv_weight.shape[2:])}, got {list(x.shape[2:])}")
    norm = group_norm.check_options(x, conv_weight.shape[0], groups, weight, bias, eps, activation)
    return convolve(Convolution(x, conv_weight, stride, padding, GroupNormTerms(conv_bias, None, weight, bias), norm))


def convolve(conv: Convolution) -> Tensor:
    y: Tensor = _dispatch(conv)
    return y


def _per_axis(name: str, value: Any, x: Tensor, least: int) -> tuple[int, ...]:
    values = value if isinstance(value, tuple | list) else (value,) * (x.ndim - 2)
    if len(values) != x.ndim - 2:
        raise ValueError(f"{name} must be an integer or {x.ndim - 2} of them, got {value}")
    return tuple(check_count(name, each, least) for each in values)


def _in_steps(conv: Convolution, normalize: Any) -> Tensor:
    function: Any = F.conv_transpose1d if conv.transposed else CONVOLUTIONS[conv.x.ndim]
    y = function(conv.x, conv.weight, conv.terms.conv_bias if conv.norm is None else None, conv.stride, conv.padding)
    return _finished(y if conv.norm is None else normalize(y, *conv.terms, conv.norm), *conv.after)


def _finished(y: Tensor, factor: Tensor | None, term: Tensor | None) -> Tensor:
    if factor is None:
        return y if term is None else y + term
    return y * factor if term is None else torch.addcmul(term, y, factor)


_kernel = KernelOp(
    "megawatt.ops.conv.kernel.conv1d:conv1d",
    Conv1dOptions,
    inputs=5 + len(GroupNormTerms._fields),
    outputs=1,
    extras=2,
    keep=lambda inputs, results, _: (*inputs[:2], results[2], results[1], *inputs[2:8]),
)


def _run_vendor(conv: Convolution) -> Tensor:
    return _in_steps(conv, lambda *args: group_norm.kernel(*args)[0])


def _run_kernel(conv: Convolution, on_hopper: bool = False) -> Tensor:
    trains = needs_gradient(conv.x, conv.weight, *conv.terms, *conv.after)
    if conv.x.ndim > 3 or (trains and conv.norm is None):
        return _run_vendor(conv)
    norm = conv.norm or GroupOptions(0, 0.0, "identity", conv.x.dtype)
    options = Conv1dOptions(*norm, conv.stride[0], conv.padding[0], conv.length, conv.transposed, trains, on_hopper)
    after = (None, None) if trains else conv.after
    y: Tensor = _kernel(conv.x, conv.weight, *conv.terms, *after, semaphores_for(conv.x), options)[0]
    return _finished(y, *conv.after) if trains else y


def _why_no_kernel(conv: Convolution) -> str | None:
    return why_no_kernel(conv.x, conv.weight, *conv.terms, *conv.after)


def _why_no_hopper(conv: Convolution) -> str | None:
    if (reason := why_no_hopper(conv.x) or _why_no_kernel(conv)) is not None:
        return reason
    others = (*(each for each in (*conv.terms, *conv.after) if each is not None), conv.norm or conv.x)
    if conv.x.ndim != 3 or any(each.dtype != conv.x.dtype for each in others):
        return "it takes 1-D inputs, all in one dtype"
    groups = 0 if conv.norm is None else conv.norm.groups
    return Conv1dShape.of(conv.weight, conv.length, conv.stride[0], groups, conv.transposed).why_not()


def _why_hopper_is_slower(_: Convolution) -> str | None:
    return None if launches_are_free() else "alone, it has no kernel before it to prefetch under"


def _why_no_cudnn(conv: Convolution) -> str | None:
    return _why_no_kernel(conv) if conv.x.is_cuda else "cuDNN needs a GPU"


def _why_cudnn_is_slower(conv: Convolution) -> str | None:
    few = conv.x.ndim == 3 and conv.x.shape[0] * max(conv.length, 16) <= _FEW_COLUMNS
    return "ours streams the weights in one kernel" if few else None


_dispatch = Dispatcher(
    "conv_group_norm",
    Backend("vendor", _run_vendor, _why_no_cudnn, _why_cudnn_is_slower),
    Backend("sm90", lambda conv: _run_kernel(conv, on_hopper=True), _why_no_hopper, _why_hopper_is_slower),
    Backend("triton", _run_kernel, _why_no_kernel),
    Backend("reference", lambda conv: _in_steps(conv, group_norm.run_reference)),
)
