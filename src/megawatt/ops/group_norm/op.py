"""group_norm: validation, autograd and the choice of backend."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.ops.gate.reference import ACTIVATIONS
from megawatt.ops.group_norm.reference import normalize_groups
from megawatt.ops.precision import result_dtype
from megawatt.ops.validate import check_choice, check_count, check_number, check_tensor
from megawatt.runtime.autograd import KernelOp, Tensors
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import why_no_kernel


class GroupNormTerms(NamedTuple):
    """The optional tensors in (norm(x + conv_bias + embedding) * weight + bias) * scale + shift."""

    conv_bias: Tensor | None = None  # [C]
    embedding: Tensor | None = None  # [N, C]
    weight: Tensor | None = None  # [C]
    bias: Tensor | None = None  # [C]
    scale: Tensor | None = None  # [N, C]
    shift: Tensor | None = None  # [N, C]


class GroupNormOptions(NamedTuple):
    groups: int
    eps: float
    activation: str
    dtype: torch.dtype


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """Returns activation(GroupNorm(x) * scale + shift), for x [N, C, ...].

    weight and bias are [C]; scale and shift are [N, C]. The result is channels-last if x is, and contiguous otherwise.
    """
    check_tensor("x", x, min_dims=2)
    options = check_options(x, x.shape[1], groups, weight, bias, eps, activation)
    terms = GroupNormTerms(None, None, weight, bias, _per_sample("scale", scale, x), _per_sample("shift", shift, x))
    return run_group_norm(x, terms, options)


def run_group_norm(x: Tensor, terms: GroupNormTerms, options: GroupNormOptions) -> Tensor:
    """Runs GroupNorm on arguments that are already validated."""
    y: Tensor = _dispatch(x, *terms, options)
    return y


def check_options(
    x: Tensor,
    channels: int,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str | None,
) -> GroupNormOptions:
    if channels % check_count("groups", groups):
        raise ValueError(f"groups must divide the {channels} channels, got {groups}")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_tensor(name, parameter, same_device_as=x, shape=(channels,))
    check_choice("activation", activation, tuple(ACTIVATIONS))
    dtype = result_dtype("group_norm", x.dtype, x)
    return GroupNormOptions(groups, check_number("eps", eps, low=0), activation or "identity", dtype)


def _per_sample(name: str, term: Tensor | None, x: Tensor) -> Tensor | None:
    if term is None:
        return None
    check_tensor(name, term, same_device_as=x)
    if term.ndim == x.ndim > 2 and term.shape[2:].numel() == 1:
        term = term.flatten(1)
    check_tensor(name, term, shape=x.shape[:2])
    return term


def _save_for_backward(inputs: Tensors, results: Tensors, options: GroupNormOptions) -> Tensors:
    _, statistics = results
    return statistics, *inputs


kernel = KernelOp(
    "megawatt.ops.group_norm.kernel.launchers:group_norm",
    GroupNormOptions,
    inputs=1 + len(GroupNormTerms._fields),
    outputs=1,
    extras=1,
    keep=_save_for_backward,
)


def run_reference(x: Tensor, *rest: Any) -> Tensor:
    *terms, (groups, eps, activation, dtype) = rest
    return normalize_groups(x, groups, terms, eps, None if activation == "identity" else activation).to(dtype)


_dispatch = Dispatcher(
    "group_norm", Backend("triton", lambda *args: kernel(*args)[0], why_no_kernel), Backend("reference", run_reference)
)
