"""SwiGLU and GeGLU: validation, autograd and the choice of backend."""

from typing import NamedTuple, cast

from torch import Tensor

from megawatt.ops.gate import reference
from megawatt.ops.validate import check_choice, check_tensor
from megawatt.runtime.autograd import KernelOp
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import why_no_kernel


class GateOptions(NamedTuple):
    activation: str
    gate_half: int | None = None  # if there is one input, the half of its last axis that is the gate


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns silu(gate) * up, for two tensors of one shape."""
    return _glu(_swiglu, gate, up, "silu")


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "tanh") -> Tensor:
    """Returns gelu(gate) * up, for two tensors of one shape. `approximate` is "tanh", or "none" for the exact GELU."""
    check_choice("approximate", approximate, ("tanh", "none"))
    return _glu(_geglu, gate, up, "gelu_tanh" if approximate == "tanh" else "gelu")


def merged_glu(x: Tensor, activation: str, gate_half: int) -> Tensor:
    """Returns the activation of one half of x [..., 2 N] times the other half. The backward writes one gradient."""
    return cast(Tensor, (_swiglu if activation == "silu" else _geglu)(x, None, GateOptions(activation, gate_half)))


def gate_and_up(x: Tensor, up: Tensor | None, options: GateOptions) -> tuple[Tensor, Tensor]:
    if up is not None:
        return x, up
    width = x.shape[-1] // 2
    first, second = x[..., :width], x[..., width:]
    return (second, first) if options.gate_half else (first, second)


def _glu(dispatch: Dispatcher, gate: Tensor, up: Tensor, activation: str) -> Tensor:
    check_tensor("gate", gate)
    check_tensor("up", up, same_device_as=gate, shape=gate.shape)
    return cast(Tensor, dispatch(gate, up, GateOptions(activation)))


def _run_reference(x: Tensor, up: Tensor | None, options: GateOptions) -> Tensor:
    gate, up = gate_and_up(x, up, options)
    return reference.ACTIVATIONS[options.activation](gate) * up


_kernel = KernelOp("megawatt.ops.gate.kernel:gate", GateOptions, inputs=2, outputs=1, keep=lambda inputs, _, __: inputs)

_swiglu, _geglu = (
    Dispatcher(
        op,
        Backend("triton", lambda x, up, options: _kernel(x, up, options)[0], why_no_kernel),
        Backend("reference", _run_reference),
    )
    for op in ("swiglu", "geglu")
)
