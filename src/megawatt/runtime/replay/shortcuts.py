"""Cuts short the large GEMMs and attention of a call whose values nobody reads, as in a trace or a dry run."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from megawatt.runtime.private import pytree
from megawatt.runtime.replay import aten

_MIN_WORK = 1 << 38  # multiply-adds, about a millisecond of an H100. A step of a video model takes many seconds
_KEYS = 128


def run_for_layout(op: Any, args: Any, kwargs: Any) -> Any:
    """Returns results with the shapes and strides of the op's, but perhaps not its values."""
    name = aten.name_of(op)
    if name in ("mm", "addmm") and op is op.overloadpacket.default:
        a, b = args[-2:]
        if a.numel() * b.shape[-1] >= _MIN_WORK and a.shape[1:] == b.shape[:1] and a.dtype == b.dtype:
            return a.new_zeros(a.shape[0], b.shape[1])
    elif name.startswith("_scaled_dot_product") and "backward" not in name:
        q, k, v, *rest = args
        if q.numel() * k.shape[-2] >= _MIN_WORK:
            named = {key: _first_keys(x) for key, x in kwargs.items()}
            return op(q, k[..., :_KEYS, :], v[..., :_KEYS, :], *map(_first_keys, rest), **named)
    return op(*args, **kwargs)


def run_in_a_trace(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs an op for its layout alone. It spares cuDNN half a second of planning attention that a rule may replace."""
    if aten.name_of(op) != "_scaled_dot_product_cudnn_attention":
        return run_for_layout(op, args, kwargs)
    on_meta, named = pytree.tree_map_only(Tensor, partial(torch.empty_like, device="meta"), (args, kwargs))
    return pytree.tree_map_only(Tensor, partial(torch.zeros_like, device=args[0].device), op(*on_meta, **named))


def _first_keys(mask: Any) -> Any:
    return mask[..., :_KEYS] if isinstance(mask, Tensor) else mask
