"""Softmax: validation, autograd and the choice of backend."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from megawatt.ops.precision import result_dtype
from megawatt.ops.softmax import reference
from megawatt.ops.validate import check_tensor
from megawatt.runtime.autograd import KernelOp, Tensors
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import why_no_kernel


class SoftmaxOptions(NamedTuple):
    dtype: torch.dtype  # of y, which autocast may widen
    input_dtype: torch.dtype  # of x, and so of dx


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Returns exp(x) / sum(exp(x)) along `dim`. A row that is all -inf gives NaN, as in PyTorch."""
    check_tensor("x", x)
    dims = max(x.ndim, 1)
    if not isinstance(dim, int):
        raise TypeError(f"dim must be an int, got {type(dim).__name__}")
    if not -dims <= dim < dims:
        raise IndexError(f"dim must be in [{-dims}, {dims - 1}] for x of shape {list(x.shape)}, got {dim}")
    return cast(Tensor, _dispatch(x, dim % dims))


def _save_for_backward(inputs: Tensors, results: Tensors, options: SoftmaxOptions) -> Tensors:
    """Keeps y, which is all that the backward needs."""
    return results


# The string names softmax_forward and softmax_backward, so that Triton is imported only on the first call.
_kernel = KernelOp("megawatt.ops.softmax.kernel:softmax", SoftmaxOptions, inputs=1, outputs=1, keep=_save_for_backward)


def _run_kernel(x: Tensor, dim: int) -> Tensor:
    options = SoftmaxOptions(result_dtype("softmax.int", x.dtype, x), x.dtype)
    if dim == x.ndim - 1:
        return cast(Tensor, _kernel(x, options)[0])
    # The kernels reduce only over the last dimension.
    y: Tensor = _kernel(torch.atleast_1d(x).transpose(dim, -1), options)[0]
    return y.transpose(dim, -1).contiguous().view(x.shape)


def _why_slower(x: Tensor, dim: int) -> str | None:
    return "an inner dimension costs two transposes" if dim < x.ndim - 1 else None


# Backends are tried in order. Each has a function that runs it, and may say why it cannot, or why it is slower.
_dispatch = Dispatcher(
    "softmax", Backend("triton", _run_kernel, why_no_kernel, _why_slower), Backend("reference", reference.softmax)
)
