"""The gated RMSNorm: validation, autograd and the choice of backend."""

import functools
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from megawatt.ops.gated_norm import reference
from megawatt.ops.precision import upcast
from megawatt.ops.validate import check_choice, check_count, check_number, check_tensor
from megawatt.runtime import recompute
from megawatt.runtime.autograd import KernelOp, Tensors
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import why_no_kernel


class GatedNormOptions(NamedTuple):
    eps: float
    group_size: int | None
    norm_before_gate: bool
    activation: str
    dtype: torch.dtype  # of the output
    recompute_output: bool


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
    """Returns rms_norm(x) * weight * activation(gate), or else rms_norm(x * activation(gate)) * weight.

    The first is Gated DeltaNet's, and the second, with `norm_before_gate=False`, is Mamba-2's. x and gate are [..., N]
    and weight is [N]; their dtypes may differ, and the result has that of x. Each `group_size` columns are normalised
    together, by default all N. `activation` is "silu" or "sigmoid".
    """
    return gated_norm(
        x, gate, weight, eps, group_size=group_size, norm_before_gate=norm_before_gate, activation=activation
    )


def gated_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    *,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    activation: str = "silu",
    dtype: torch.dtype | None = None,
    recompute_output: bool = False,
    flatten_heads: bool = False,
) -> Tensor:
    """Runs `gated_rms_norm`. `dtype` overrides the output's, and `flatten_heads` merges its last two axes.

    With `recompute_output`, a GEMM that reads the very tensor returned does not save it, but recomputes it.
    """
    check_tensor("x", x, min_dims=2 if flatten_heads else 1)
    check_tensor("gate", gate, same_device_as=x, shape=x.shape)
    check_tensor("weight", weight, same_device_as=x, shape=x.shape[-1:])
    check_choice("activation", activation, tuple(reference.GATES))
    if group_size is not None and x.shape[-1] % check_count("group_size", group_size):
        raise ValueError(f"group_size must divide the {x.shape[-1]} columns of x, got {group_size}")
    options = GatedNormOptions(
        check_number("eps", eps, low=0),
        None if group_size == x.shape[-1] else group_size,
        bool(norm_before_gate),
        activation,
        dtype or x.dtype,
        recompute_output and not torch.compiler.is_compiling(),
    )
    return cast(Tensor, _dispatch(x, gate, weight, options, flatten_heads))


def _save_for_backward(inputs: Tensors, results: Tensors, options: GatedNormOptions) -> Tensors:
    return inputs


_kernel = KernelOp(
    "megawatt.ops.gated_norm.kernel:gated_norm", GatedNormOptions, inputs=3, outputs=1, keep=_save_for_backward
)


def _run_kernel(x: Tensor, gate: Tensor, weight: Tensor, options: GatedNormOptions, flatten_heads: bool) -> Tensor:
    y: Tensor = _kernel(x, gate, weight, options)[0]
    y = y.flatten(-2) if flatten_heads else y
    if options.recompute_output:
        if recompute.is_distributed():  # FSDP may have freed it by the time the GEMM recomputes
            weight = weight.detach().clone()
        recompute.offer(y, recompute.Recipe(functools.partial(_recompute, options, flatten_heads), (x, gate, weight)))
    return y


def _recompute(options: GatedNormOptions, flatten_heads: bool, *inputs: Tensor) -> Any:
    y: Any = _kernel.forward(*inputs, options)[0]
    return y.flatten(-2) if flatten_heads else y


def _run_reference(x: Tensor, gate: Tensor, weight: Tensor, options: GatedNormOptions, flatten_heads: bool) -> Tensor:
    y = reference.gated_rms_norm(
        upcast(x), gate, weight, options.eps,
        group_size=options.group_size, norm_before_gate=options.norm_before_gate, activation=options.activation,
    ).to(options.dtype)  # fmt: skip
    return y.flatten(-2) if flatten_heads else y


_dispatch = Dispatcher(
    "gated_rms_norm", Backend("triton", _run_kernel, why_no_kernel), Backend("reference", _run_reference)
)
