"""Dtypes under autocast, and the dtype of statistics and accumulators."""

from typing import Any

import torch
from torch import Tensor

from megawatt.runtime import private

# PyTorch's own lists differ between devices and releases, so ask it.
_WIDENED_BY_AUTOCAST = {
    (op, device)
    for op in ("group_norm", "layer_norm", "rms_norm", "softmax.int")
    for device in ("cpu", "cuda")
    if private.has_kernel_for(f"aten::{op}", f"Autocast{device.upper()}")
}


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Returns the dtype in which a matmul would take `tensor`, under autocast or not."""
    device = "cuda" if tensor.is_cuda else tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def cast_for_matmul(value: Any) -> Any:
    """Casts a floating-point tensor as autocast would for a matmul. Anything else is left to validation."""
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    dtype = matmul_dtype(value)
    return value if dtype == value.dtype else value.to(dtype)


def result_dtype(op: str, dtype: torch.dtype, tensor: Tensor) -> torch.dtype:
    """Returns the output dtype of PyTorch's `op` for an input of `dtype` on the device of `tensor`."""
    device = "cuda" if tensor.is_cuda else "cpu"
    return (
        accumulator_dtype(dtype)
        if torch.is_autocast_enabled(device) and (op, device) in _WIDENED_BY_AUTOCAST
        else dtype
    )


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype to accumulate `dtype` in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def upcast(tensor: Tensor) -> Tensor:
    return tensor.to(accumulator_dtype(tensor.dtype))
