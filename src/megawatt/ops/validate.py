"""Checks that ops share. Each error names the argument, what it got and what it needs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int64, torch.int32)


def check_tensor(
    name: str,
    value: object,
    *,
    same_device_as: Tensor | None = None,
    shape: Sequence[int] | None = None,
    dtypes: Sequence[torch.dtype] = FLOAT_DTYPES,
    min_dims: int = 0,
) -> None:
    """Checks that `value` is a dense tensor of one of `dtypes`, on the device of `same_device_as`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if value.is_nested else value.layout} one")
    if same_device_as is not None and value.device != same_device_as.device:
        raise ValueError(f"{name} must be on device {same_device_as.device} with the other inputs, got {value.device}")
    if shape is not None and value.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")
    if value.ndim < min_dims:
        raise ValueError(f"{name} must have at least {min_dims} dimension(s), got shape {list(value.shape)}")


def check_layer(name: str, weight: Any, bias_name: str, bias: Any, x: Tensor, width: int | None = None) -> None:
    """Checks a linear layer's weight [out, width] and bias against `x`. `width` defaults to the last size of `x`."""
    width = x.shape[-1] if width is None else width
    check_tensor(name, weight, same_device_as=x, dtypes=(x.dtype,))
    if weight.ndim != 2 or weight.shape[1] != width:
        raise ValueError(f"{name} must have shape [out, {width}], got {list(weight.shape)}")
    if bias is not None:
        check_tensor(bias_name, bias, same_device_as=x, shape=weight.shape[:1], dtypes=(x.dtype,))


def check_offsets(name: str, offsets: Any, like: Tensor, tokens: int) -> None:
    """Checks the bounds of packed sequences. On a GPU, a kernel must assert the same of their values."""
    check_tensor(name, offsets, same_device_as=like, dtypes=INDEX_DTYPES)
    if offsets.ndim != 1 or offsets.numel() == 0:
        raise ValueError(f"{name} must have shape [sequences + 1], got {list(offsets.shape)}")
    if offsets.is_cpu and not torch.compiler.is_compiling():
        check_offset_values(name, offsets, tokens)


def check_offset_values(name: str, offsets: Tensor, tokens: int) -> None:
    if offsets[0] < 0 or offsets[-1] > tokens or (offsets.diff() < 0).any():
        raise ValueError(f"{name} must be non-decreasing, and must stay within [0, {tokens}], got {offsets}")


def count_sequences(name: str, x: Tensor, cu_seqlens: Tensor | None, starts: Tensor | None) -> int:
    """Checks both ways of packing documents into x [B, T, ...], and returns the number of sequences."""
    if starts is not None:
        check_tensor("starts", starts, same_device_as=x, shape=x.shape[:2], dtypes=(torch.bool,))
    if cu_seqlens is None:
        return x.shape[0]
    check_offsets("cu_seqlens", cu_seqlens, x, x.shape[1])
    if x.shape[0] != 1:
        raise ValueError(f"{name} must have shape [1, T, ...] with cu_seqlens, got {list(x.shape)}")
    return cu_seqlens.shape[0] - 1


def check_number(name: str, value: object, *, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (low <= value <= high and -math.inf < value < math.inf):
        raise ValueError(f"{name} must be a finite number in [{low}, {high}], got {value}")
    return float(value)


def check_count(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return value


def check_softcap(softcap: Any) -> float | None:
    if softcap is not None and check_number("softcap", softcap) <= 0:
        raise ValueError(f"softcap must be positive or None, got {softcap}")
    return None if softcap is None else float(softcap)


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
