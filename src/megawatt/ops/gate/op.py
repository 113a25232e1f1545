"""The gates: validation, autograd and the choice of backend."""

from typing import NamedTuple, cast

from torch import Tensor

from megawatt.ops.gate import reference
from megawatt.ops.precision import for_product
from megawatt.ops.validate import check_choice, check_tensor, check_weight
from megawatt.runtime.autograd import KernelOp
from megawatt.runtime.backends import Backend, Dispatcher, why_no_kernel


class GateOptions(NamedTuple):
    activation: str


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, for two tensors of one shape."""
    return _gate(_swiglu, gate, up, "silu")


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "tanh") -> Tensor:
    """gelu(gate) * up, for two tensors of one shape. `approximate` is "tanh", or "none" for the exact GELU."""
    check_choice("approximate", approximate, ("tanh", "none"))
    return _gate(_geglu, gate, up, "gelu_tanh" if approximate == "tanh" else "gelu")


def gated_mlp(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *, activation: str | None = "silu") -> Tensor:
    """(activation(x w_gateᵀ) * x w_upᵀ) w_downᵀ. x is [..., N], w_gate and w_up [H, N], and w_down [out, H].

    The backward recomputes the gated product, so a third less is kept than by the three layers.
    """
    x, w_gate, w_up, w_down = for_product(x), for_product(w_gate), for_product(w_up), for_product(w_down)
    check_tensor("x", x, min_dims=1)
    check_weight("w_gate", w_gate, x)
    check_tensor("w_up", w_up, beside=x, shape=w_gate.shape, dtypes=(x.dtype,))
    check_weight("w_down", w_down, w_gate.t())
    check_choice("activation", activation, tuple(reference.ACTIVATIONS))
    return cast(Tensor, _gated_mlp(x, w_gate, w_up, w_down, activation))


def _gate(dispatch: Dispatcher, gate: Tensor, up: Tensor, activation: str) -> Tensor:
    check_tensor("gate", gate)
    check_tensor("up", up, beside=gate, shape=gate.shape)
    return cast(Tensor, dispatch(gate, up, activation))


_gate_kernel = KernelOp(
    "megawatt.ops.gate.kernel:gate", GateOptions, inputs=2, outputs=1, keep=lambda inputs, _, __: inputs
)
_mlp_kernel = KernelOp(
    "megawatt.ops.gate.kernel:gated_mlp",
    GateOptions,
    inputs=4,
    outputs=1,
    extras=2,
    keep=lambda inputs, results, _: (*inputs, *results[1:]),
)

_swiglu, _geglu = (
    Dispatcher(
        name,
        Backend("triton", lambda gate, up, kind: _gate_kernel(gate, up, GateOptions(kind))[0], why_no_kernel),
        Backend("reference", lambda gate, up, kind: reference.ACTIVATIONS[kind](gate) * up),
    )
    for name in ("swiglu", "geglu")
)
_gated_mlp = Dispatcher(
    "gated_mlp",
    Backend("triton", lambda *args: _mlp_kernel(*args[:4], GateOptions(args[4] or "identity"))[0], why_no_kernel),
    Backend("reference", lambda *args: reference.gated_mlp(*args[:4], activation=args[4])),
)
