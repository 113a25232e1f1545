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


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns silu(gate) * up, for two tensors of one shape."""
    return _glu(_swiglu, gate, up, "silu")


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "tanh") -> Tensor:
    """Returns gelu(gate) * up, for two tensors of one shape. `approximate` is "tanh", or "none" for the exact GELU."""
    check_choice("approximate", approximate, ("tanh", "none"))
    return _glu(_geglu, gate, up, "gelu_tanh" if approximate == "tanh" else "gelu")


def _glu(dispatch: Dispatcher, gate: Tensor, up: Tensor, activation: str) -> Tensor:
    check_tensor("gate", gate)
    check_tensor("up", up, same_device_as=gate, shape=gate.shape)
    return cast(Tensor, dispatch(gate, up, activation))


_kernel = KernelOp("megawatt.ops.gate.kernel:gate", GateOptions, inputs=2, outputs=1, keep=lambda inputs, _, __: inputs)

_swiglu, _geglu = (
    Dispatcher(
        op,
        Backend("triton", lambda gate, up, activation: _kernel(gate, up, GateOptions(activation))[0], why_no_kernel),
        Backend("reference", lambda gate, up, activation: reference.ACTIVATIONS[activation](gate) * up),
    )
    for op in ("swiglu", "geglu")
)
