"""Decides whether a LayerNorm's input can be recovered from its output closely enough for the accuracy rule."""

import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.runtime.modes import checkpointing
from megawatt.runtime.private import version_of
from megawatt.runtime.recompute import is_distributed


def is_invertible(weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> bool:
    """Returns whether a LayerNorm with these parameters and output dtype can be inverted. It synchronises the GPU."""
    parameter = weight if weight is not None else bias
    if parameter is None:
        return True
    if not _can_read_on_host(parameter):
        return False
    return bool(_inverts_accurately(torch.ones_like(parameter) if weight is None else weight, bias, dtype))


def _can_read_on_host(x: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


@torch.no_grad()
def _inverts_accurately(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns, for each row of `weight`, whether inverting its norm is accurate.

    Rounding y costs (y - bias) / weight a relative error of about sqrt(1 + (bias / weight)²) roundings. The limits on
    the weight keep y clear of subnormals and of overflow.
    """
    magnitude, limits = weight.float().abs(), torch.finfo(dtype)
    safe: Tensor = (magnitude >= 16 * limits.tiny) & (magnitude <= limits.max / (2 + weight.shape[-1] ** 0.5))
    return (safe if bias is None else safe & (bias.abs() <= 2 * magnitude)).all(-1)


# The dtype of each norm's output, and a result that has not been used yet, with the parameters' versions.
_dtypes: "weakref.WeakKeyDictionary[nn.Module, torch.dtype]" = weakref.WeakKeyDictionary()
_results: "weakref.WeakKeyDictionary[nn.Module, tuple[list[tuple[int, int]], bool]]" = weakref.WeakKeyDictionary()


def module_is_invertible(norm: nn.Module, dtype: torch.dtype) -> bool:
    """Returns whether the module `norm` can be inverted.

    One check serves the next call of every norm seen so far, so a model synchronises once a step.
    """
    # Sharded weights can only be read one at a time, and a synchronisation on one rank holds up all.
    if torch.compiler.is_compiling() or checkpointing() or is_distributed():
        return False
    if not (torch.is_grad_enabled() and _is_readable(norm) and _can_read_on_host(norm.weight)):  # type: ignore[arg-type]
        return False
    if _dtypes.get(norm) != dtype or _results.get(norm, (None,))[0] != _versions(norm):
        _dtypes[norm] = dtype
        _check_all_norms()
    return _results.pop(norm)[1]


def _is_readable(norm: nn.Module) -> bool:
    """Returns whether the parameters' values can be read now, unlike those that are sharded between calls."""
    weight, bias = getattr(norm, "weight", None), getattr(norm, "bias", None)
    return type(weight) is nn.Parameter and not weight.is_meta and (bias is None or type(bias) is nn.Parameter)


def _versions(norm: Any) -> list[tuple[int, int]]:
    return [(x.data_ptr(), version_of(x)) for x in (norm.weight, getattr(norm, "bias", None)) if x is not None]


def _check_all_norms() -> None:
    """Checks every known norm, with one synchronisation for each group of like parameters."""
    groups: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for norm, dtype in list(_dtypes.items()):
        if _is_readable(norm):
            groups[dtype, getattr(norm, "bias", None) is None, norm.weight.device, norm.weight.shape].append(norm)
    for (dtype, no_bias, *_), norms in groups.items():
        with torch.no_grad():
            weights = torch.stack([norm.weight for norm in norms])
            biases = None if no_bias else torch.stack([norm.bias for norm in norms])
        for norm, result in zip(norms, _inverts_accurately(weights, biases, dtype).tolist(), strict=True):
            _results[norm] = _versions(norm), result
