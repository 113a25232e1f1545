"""Whether a LayerNorm's output gives its input back, closely enough to keep the accuracy rule."""

import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.runtime.modes import checkpointing
from megawatt.runtime.recompute import is_distributed


def gives_input_back(weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> bool:
    """Waits for the device."""
    given = weight if weight is not None else bias
    if given is None:
        return True
    return _can_look(given) and bool(_safe(torch.ones_like(given) if weight is None else weight, bias, dtype))


def _can_look(x: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


@torch.no_grad()
def _safe(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """For each row of weights.

    Rounding y costs (y - bias) / weight a relative error of about sqrt(1 + (bias / weight)²) roundings. The limits on
    the weight keep y clear of subnormals and of overflow.
    """
    size, limits = weight.float().abs(), torch.finfo(dtype)
    safe: Tensor = (size >= 16 * limits.tiny) & (size <= limits.max / (2 + weight.shape[-1] ** 0.5))
    return (safe if bias is None else safe & (bias.abs() <= 2 * size)).all(-1)


# The dtype of each norm's output, and a verdict that has not been used yet, with the parameters that it is about.
_dtypes: "weakref.WeakKeyDictionary[nn.Module, torch.dtype]" = weakref.WeakKeyDictionary()
_verdicts: "weakref.WeakKeyDictionary[nn.Module, tuple[Any, bool]]" = weakref.WeakKeyDictionary()


def vetted(norm: nn.Module, dtype: torch.dtype) -> bool:
    """The same for a module. One look serves the next call of every norm seen so far, so a model waits once a step."""
    # Sharded weights can only be seen one at a time, and a wait on one rank holds up all.
    if torch.compiler.is_compiling() or checkpointing() or is_distributed():
        return False
    if not (torch.is_grad_enabled() and _is_readable(norm) and _can_look(norm.weight)):  # type: ignore[arg-type]
        return False
    if _dtypes.get(norm) != dtype or _verdicts.get(norm, (None,))[0] != _state(norm):
        _dtypes[norm] = dtype
        _look_at_all()
    return _verdicts.pop(norm)[1]


def _is_readable(norm: Any) -> bool:
    """Not so for a parameter that is sharded between calls."""
    weight, bias = getattr(norm, "weight", None), getattr(norm, "bias", None)
    return type(weight) is nn.Parameter and not weight.is_meta and (bias is None or type(bias) is nn.Parameter)


def _state(norm: Any) -> Any:
    return [(x.data_ptr(), x._version) for x in (norm.weight, getattr(norm, "bias", None)) if x is not None]


def _look_at_all() -> None:
    groups: dict[Any, list[Any]] = defaultdict(list)
    for norm, dtype in list(_dtypes.items()):
        if _is_readable(norm):
            groups[dtype, getattr(norm, "bias", None) is None, norm.weight.device, norm.weight.shape].append(norm)
    for (dtype, unbiased, *_), norms in groups.items():
        with torch.no_grad():
            weights = torch.stack([norm.weight for norm in norms])
            biases = None if unbiased else torch.stack([norm.bias for norm in norms])
        for norm, verdict in zip(norms, _safe(weights, biases, dtype).tolist(), strict=True):
            _verdicts[norm] = _state(norm), verdict
