"""conv_group_norm: validation, autograd and the choice of backend."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.conv.options import Conv1dOptions
from megawatt.ops.conv.reference import CONVOLUTIONS
from megawatt.ops.conv.sm90 import Conv1dShape
from megawatt.ops.group_norm import op as group_norm
from megawatt.ops.group_norm.op import GroupNormOptions, GroupNormTerms
from megawatt.ops.precision import cast_for_matmul
from megawatt.ops.validate import check_count, check_tensor
from megawatt.runtime.autograd import KernelOp, Tensors, needs_gradient
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.cuda import why_no_hopper
from megawatt.runtime.device import why_no_kernel
from megawatt.runtime.launch_modes import launches_are_free
from megawatt.runtime.semaphores import semaphores_for

# Up to this many output positions in the batch, a conv1d only streams its weights, and cuDNN takes several kernels.
# Past it, ours reads the weights again for every 16 positions.
_MAX_STREAMING_POSITIONS = 128


class Convolution(NamedTuple):
    """A convolution, with the norm and the elementwise ops that are fused after it."""

    x: Tensor
    weight: Tensor
    stride: Sequence[int]
    padding: Sequence[int]
    terms: GroupNormTerms
    norm: GroupNormOptions | None
    # (post_scale, post_add), each [N, C, L]: the result is y * post_scale + post_add.
    after: tuple[Tensor | None, Tensor | None] = None, None
    transposed: bool = False  # in 1-D only

    @property
    def length(self) -> int:
        """The size of the output's last axis."""
        length, taps, stride, padding = self.x.shape[-1], self.weight.shape[-1], self.stride[-1], self.padding[-1]
        if self.transposed:
            return (length - 1) * stride - 2 * padding + taps
        return (length + 2 * padding - taps) // stride + 1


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
    """Returns activation(GroupNorm(conv(x))), for x [N, C, ...] with one to three spatial axes.

    In 1-D it is one kernel. Otherwise the convolution is cuDNN's, and its bias folds into the norm's pass.
    """
    x, conv_weight, conv_bias = map(cast_for_matmul, (x, conv_weight, conv_bias))
    check_tensor("x", x)
    if x.ndim not in CONVOLUTIONS:
        raise ValueError(f"x must have shape [N, C] and then one to three more sizes, got {list(x.shape)}")
    check_tensor("conv_weight", conv_weight, same_device_as=x, dtypes=(x.dtype,))
    if conv_weight.ndim != x.ndim or conv_weight.shape[1] != x.shape[1] or conv_weight.numel() == 0:
        shape = f"[out, {x.shape[1]}{', taps' * (x.ndim - 2)}]"
        raise ValueError(f"conv_weight must have shape {shape}, and no empty axis, got {list(conv_weight.shape)}")
    if conv_bias is not None:
        check_tensor("conv_bias", conv_bias, same_device_as=x, shape=conv_weight.shape[:1], dtypes=(x.dtype,))
    stride, padding = _per_axis("stride", stride, x, 1), _per_axis("padding", padding, x, 0)
    if any(x.shape[2 + axis] + 2 * padding[axis] < conv_weight.shape[2 + axis] for axis in range(x.ndim - 2)):
        raise ValueError(f"x, padded, must be no smaller than {list(conv_weight.shape[2:])}, got {list(x.shape[2:])}")
    norm = group_norm.check_options(x, conv_weight.shape[0], groups, weight, bias, eps, activation)
    return convolve(Convolution(x, conv_weight, stride, padding, GroupNormTerms(conv_bias, None, weight, bias), norm))


def convolve(conv: Convolution) -> Tensor:
    """Runs a convolution whose arguments are already validated."""
    y: Tensor = _dispatch(conv)
    return y


def _per_axis(name: str, value: object, x: Tensor, minimum: int) -> tuple[int, ...]:
    values = value if isinstance(value, tuple | list) else (value,) * (x.ndim - 2)
    if len(values) != x.ndim - 2:
        raise ValueError(f"{name} must be an integer or {x.ndim - 2} of them, got {value}")
    return tuple(check_count(name, each, minimum) for each in values)


def _run_unfused(conv: Convolution, normalize: Callable[..., Tensor]) -> Tensor:
    function: Callable[..., Tensor] = F.conv_transpose1d if conv.transposed else CONVOLUTIONS[conv.x.ndim]
    y = function(conv.x, conv.weight, conv.terms.conv_bias if conv.norm is None else None, conv.stride, conv.padding)
    return _apply_post_ops(y if conv.norm is None else normalize(y, *conv.terms, conv.norm), *conv.after)


def _apply_post_ops(y: Tensor, post_scale: Tensor | None, post_add: Tensor | None) -> Tensor:
    if post_scale is None:
        return y if post_add is None else y + post_add
    return y * post_scale if post_add is None else torch.addcmul(post_add, y, post_scale)


def _save_for_backward(inputs: Tensors, results: Tensors, options: Conv1dOptions) -> Tensors:
    x, weight, *terms, _post_scale, _post_add, _semaphores = inputs
    _, conv_out, statistics = results
    return x, weight, statistics, conv_out, *terms


_kernel = KernelOp(
    "megawatt.ops.conv.kernel.conv1d:conv1d",
    Conv1dOptions,
    inputs=5 + len(GroupNormTerms._fields),
    outputs=1,
    extras=2,
    keep=_save_for_backward,
)


def _run_vendor(conv: Convolution) -> Tensor:
    return _run_unfused(conv, lambda *args: group_norm.kernel(*args)[0])


def _run_kernel(conv: Convolution, on_hopper: bool = False) -> Tensor:
    training = needs_gradient(conv.x, conv.weight, *conv.terms, *conv.after)
    if conv.x.ndim > 3 or (training and conv.norm is None):
        return _run_vendor(conv)
    norm = conv.norm or GroupNormOptions(0, 0.0, "identity", conv.x.dtype)
    options = Conv1dOptions(*norm, conv.stride[0], conv.padding[0], conv.length, conv.transposed, training, on_hopper)
    after = (None, None) if training else conv.after
    y: Tensor = _kernel(conv.x, conv.weight, *conv.terms, *after, semaphores_for(conv.x), options)[0]
    return _apply_post_ops(y, *conv.after) if training else y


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
    return None if launches_are_free() else "outside a graph, its prefetch has no previous kernel to overlap with"


def _why_no_cudnn(conv: Convolution) -> str | None:
    return _why_no_kernel(conv) if conv.x.is_cuda else "cuDNN needs a GPU"


def _why_cudnn_is_slower(conv: Convolution) -> str | None:
    is_short = conv.x.ndim == 3 and conv.x.shape[0] * max(conv.length, 16) <= _MAX_STREAMING_POSITIONS
    return "ours streams the weights in one kernel" if is_short else None


_dispatch = Dispatcher(
    "conv_group_norm",
    Backend("vendor", _run_vendor, _why_no_cudnn, _why_cudnn_is_slower),
    Backend("sm90", lambda conv: _run_kernel(conv, on_hopper=True), _why_no_hopper, _why_hopper_is_slower),
    Backend("triton", _run_kernel, _why_no_kernel),
    Backend("reference", lambda conv: _run_unfused(conv, group_norm.run_reference)),
)
