"""The causal convolution and its one-token form: validation, autograd and the choice of backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor

from megawatt.ops.causal_conv import reference
from megawatt.ops.in_place import check_updatable, step_dispatcher
from megawatt.ops.precision import cast_for_matmul
from megawatt.ops.validate import check_choice, check_offset_values, check_tensor, count_sequences
from megawatt.runtime.autograd import KernelOp, Tensors
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import why_no_kernel


class CausalConvOptions(NamedTuple):
    activation: str  # "silu" or "identity"
    return_state: bool
    second: int = 0  # the first columns of the later parts, if the output comes in three
    third: int = 0


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: bool = False,
    starts: Tensor | None = None,
) -> Any:
    """Returns activation(bias + sum over k of weight[:, k] * x[:, t - (W - 1) + k]), a depthwise causal convolution.

    x is [B, T, D], weight [D, W] with W of 2 or more, and bias [D]. `activation` is None or "silu". Before a sequence
    come zeros, or the last W - 1 columns of `initial_state` [N, D, W - 1 or more]. `return_state` also returns each
    sequence's last W - 1 inputs, [N, D, W - 1]. The results have the dtype of x, which autocast lowers.

    The sequences are the B rows, or with B = 1 those that `cu_seqlens` [N + 1] delimits. They may be empty, and tokens
    outside all of them give zeros. `starts` (bool [B, T]) marks the tokens that begin a new document. Such a token
    hides all that precedes it, the initial state included, from later outputs and from the final state.
    """
    x = _check_layer(x, ("B", "T", "D"), weight, bias, activation)
    sequences = count_sequences("x", x, cu_seqlens, starts)
    if initial_state is not None:
        _check_state("initial_state", initial_state, sequences, weight)
        if initial_state.shape[2] >= weight.shape[1]:
            initial_state = initial_state[..., 1 - weight.shape[1] :]
    options = CausalConvOptions(activation or "identity", bool(return_state))
    return _dispatch(x, weight, bias, initial_state, cu_seqlens, starts, options)


def causal_conv1d_in_parts(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, starts: Tensor | None, widths: Sequence[int]
) -> Sequence[Tensor]:
    """Returns `causal_conv1d` split into three, such as q, k and v, whose gradients then need no concatenation."""
    x = _check_layer(x, ("B", "T", "D"), weight, bias, activation)
    count_sequences("x", x, None, starts)
    options = CausalConvOptions(activation or "identity", False, widths[0], widths[0] + widths[1])
    return cast(Sequence[Tensor], _dispatch(x, weight, bias, None, None, starts, options))


def causal_conv1d_step(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """Returns `causal_conv1d` of one token x [B, D], and shifts x into `state` [B, D, W - 1 or more] in place.

    It has no backward.
    """
    x = _check_layer(x, ("B", "D"), weight, bias, activation)
    _check_state("state", state, x.shape[0], weight)
    check_updatable("causal_conv1d_step", state, x, weight, bias)
    return cast(Tensor, _dispatch_step(state, x, weight, bias, activation))


def _check_layer(x: Tensor, axes: tuple[str, ...], weight: Tensor, bias: Tensor | None, activation: object) -> Tensor:
    """Returns x, cast as autocast would cast it. The kernels read the parameters in any dtype."""
    check_tensor("x", x)
    if x.ndim != len(axes):
        raise ValueError(f"x must have shape [{', '.join(axes)}], got {list(x.shape)}")
    check_tensor("weight", weight, same_device_as=x)
    if weight.ndim != 2 or weight.shape[0] != x.shape[-1] or weight.shape[1] < 2:
        raise ValueError(f"weight must have shape [{x.shape[-1]}, 2 or more], got {list(weight.shape)}")
    if bias is not None:
        check_tensor("bias", bias, same_device_as=x, shape=x.shape[-1:])
    check_choice("activation", activation, (None, "silu"))
    return cast(Tensor, cast_for_matmul(x))


def _check_state(name: str, state: Tensor, sequences: int, weight: Tensor) -> None:
    check_tensor(name, state, same_device_as=weight)
    channels, taps = weight.shape
    if state.ndim != 3 or state.shape[:2] != (sequences, channels) or state.shape[2] < taps - 1:
        raise ValueError(
            f"{name} must have shape [{sequences}, {channels}, {taps - 1} or more], got {list(state.shape)}"
        )


def _save_for_backward(inputs: Tensors, results: Tensors, options: CausalConvOptions) -> Tensors:
    return inputs


_kernel = KernelOp(
    "megawatt.ops.causal_conv.kernel:causal_conv", CausalConvOptions, inputs=6, outputs=2, keep=_save_for_backward
)
_kernel_in_parts = KernelOp(
    "megawatt.ops.causal_conv.kernel:causal_conv_parts", CausalConvOptions, inputs=6, outputs=3, keep=_save_for_backward
)


def _run_kernel(*args: Any) -> Any:
    if args[-1].third:
        return _kernel_in_parts(*args)
    y, state = _kernel(*args)
    return y if state is None else (y, state)


def _run_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    starts: Tensor | None,
    options: CausalConvOptions,
) -> Any:
    if cu_seqlens is not None and not x.is_cpu:
        check_offset_values("cu_seqlens", cu_seqlens, x.shape[1])
    y: Any = reference.causal_conv1d(
        x, weight, bias, activation=None if options.activation == "identity" else options.activation,
        initial_state=initial_state, cu_seqlens=cu_seqlens, return_state=options.return_state, starts=starts,
    )  # fmt: skip
    return y.tensor_split((options.second, options.third), -1) if options.third else y


def _step_reference(state: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return reference.causal_conv1d_step(x, state, weight, bias, activation=activation)


_dispatch = Dispatcher(
    "causal_conv1d", Backend("triton", _run_kernel, why_no_kernel), Backend("reference", _run_reference)
)
_dispatch_step = step_dispatcher("causal_conv1d_step", "megawatt.ops.causal_conv.kernel.step", _step_reference)
