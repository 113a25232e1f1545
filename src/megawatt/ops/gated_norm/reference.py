"""The gated RMSNorm in plain PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.norm.reference import normalize
from megawatt.ops.precision import upcast

GATES: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "sigmoid": torch.sigmoid}


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    activation: str = "silu",
) -> Tensor:
    gate = GATES[activation](upcast(gate))
    y = upcast(x) if norm_before_gate else x * gate
    groups = y if group_size is None else y.unflatten(-1, (x.shape[-1] // group_size, group_size))
    y = normalize(groups, None, None, center=False, eps=eps).reshape(x.shape) * weight
    return (y * gate if norm_before_gate else y).to(x.dtype)
