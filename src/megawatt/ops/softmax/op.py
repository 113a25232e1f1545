"""Softmax: validation, autograd and the choice of backend."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from megawatt.ops.precision import result_dtype
from megawatt.ops.softmax import reference
from megawatt.ops.validate import check_tensor
from megawatt.runtime.autograd import KernelOp
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import why_no_kernel


class SoftmaxOptions(NamedTuple):
    dtype: torch.dtype
    input_dtype: torch.dtype


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`. A row that is all -inf gives NaN, as in PyTorch."""
    check_tensor("x", x)
    dims = max(x.ndim, 1)
    if not isinstance(dim, int):
        raise TypeError(f"dim must be an int, got {type(dim).__name__}")
    if not -dims <= dim < dims:
        raise IndexError(f"dim must be in [{-dims}, {dims - 1}] for x of shape {list(x.shape)}, got {dim}")
    return cast(Tensor, _dispatch(x, dim % dims))


_kernel = KernelOp(
    "megawatt.ops.softmax.kernel:softmax", SoftmaxOptions, inputs=1, outputs=1, keep=lambda _, results, __: results
)


def _run_kernel(x: Tensor, dim: int) -> Tensor:
    options = SoftmaxOptions(result_dtype("softmax.int", x.dtype, x), x.dtype)
    if dim == x.ndim - 1:
        return cast(Tensor, _kernel(x, options)[0])
    rows: Tensor = _kernel(torch.atleast_1d(x).transpose(dim, -1), options)[0]
    return rows.transpose(dim, -1).contiguous().view(x.shape)


def _why_slower(x: Tensor, dim: int) -> str | None:
    return "an inner dimension costs two transposes" if dim < x.ndim - 1 else None


_dispatch = Dispatcher(
    "softmax", Backend("triton", _run_kernel, why_no_kernel, _why_slower), Backend("reference", reference.softmax)
)
