"""group_norm: validation, autograd and the choice of backend."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.ops.gate.reference import ACTIVATIONS
from megawatt.ops.group_norm.reference import normalize_groups
from megawatt.ops.precision import result_dtype
from megawatt.ops.validate import check_choice, check_count, check_number, check_tensor
from megawatt.runtime.autograd import KernelOp
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import why_no_kernel


class GroupNormTerms(NamedTuple):
    """Of (norm(x + conv_bias + embedding) * weight + bias) * scale + shift."""

    conv_bias: Tensor | None = None  # [C]
    embedding: Tensor | None = None  # [N, C]
    weight: Tensor | None = None  # [C]
    bias: Tensor | None = None  # [C]
    scale: Tensor | None = None  # [N, C]
    shift: Tensor | None = None  # [N, C]


class GroupOptions(NamedTuple):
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
    """activation(GroupNorm(x) * scale + shift), for x [N, C, ...]. weight and bias are [C]; scale and shift [N, C].

    The result is channels-last if x is, and contiguous otherwise.
    """
    check_tensor("x", x, min_dims=2)
    options = check_options(x, x.shape[1], groups, weight, bias, eps, activation)
    terms = GroupNormTerms(None, None, weight, bias, _per_sample("scale", scale, x), _per_sample("shift", shift, x))
    return normalized(x, terms, options)


def normalized(x: Tensor, terms: GroupNormTerms, options: GroupOptions) -> Tensor:
    y: Tensor = _dispatch(x, *terms, options)
    return y


def check_options(x: Tensor, channels: int, groups: Any, weight: Any, bias: Any, eps: Any, kind: Any) -> GroupOptions:
    if channels % check_count("groups", groups):
        raise ValueError(f"groups must divide the {channels} channels, got {groups}")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_tensor(name, parameter, beside=x, shape=(channels,))
    check_choice("activation", kind, tuple(ACTIVATIONS))
    dtype = result_dtype("group_norm", x.dtype, x)
    return GroupOptions(groups, check_number("eps", eps, low=0), kind or "identity", dtype)


def _per_sample(name: str, term: Any, x: Tensor) -> Tensor | None:
    if term is None:
        return None
    check_tensor(name, term, beside=x)
    if term.ndim == x.ndim > 2 and term.shape[2:].numel() == 1:
        term = term.flatten(1)
    check_tensor(name, term, shape=x.shape[:2])
    return term  # type: ignore[no-any-return]


kernel = KernelOp(
    "megawatt.ops.group_norm.kernel.launchers:group_norm",
    GroupOptions,
    inputs=1 + len(GroupNormTerms._fields),
    outputs=1,
    extras=1,
    keep=lambda inputs, results, _: (results[1], *inputs),
)


def run_reference(x: Tensor, *rest: Any) -> Tensor:
    groups, eps, kind, dtype = rest[-1]
    return normalize_groups(x, groups, rest[:-1], eps, None if kind == "identity" else kind).to(dtype)


_dispatch = Dispatcher(
    "group_norm", Backend("triton", lambda *args: kernel(*args)[0], why_no_kernel), Backend("reference", run_reference)
)
