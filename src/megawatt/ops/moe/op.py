"""The experts: validation, autograd and the choice of backend."""

import importlib
from typing import Any

from torch import Tensor

from megawatt.ops.gate.reference import ACTIVATIONS
from megawatt.ops.matmul.engines import check_precision
from megawatt.ops.matmul.grouped.engines import GroupedWork, backends
from megawatt.ops.moe import reference
from megawatt.ops.moe.options import ExpertGate, ExpertLayer, MoeOptions
from megawatt.ops.precision import cast_for_matmul
from megawatt.ops.validate import INDEX_DTYPES, check_choice, check_number, check_tensor
from megawatt.runtime.autograd import KernelOp, Tensors, needs_gradient
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.backends import Dispatcher

_MAX_PAIRS = 2**31 - 2**16  # rows are int32, and a last tile reaches past the end


def moe(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    *,
    activation: str | None = "silu",
    b_gate_up: Tensor | None = None,
    b_down: Tensor | None = None,
    gate: str | None = "halves",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    precision: str | None = None,
) -> Tensor:
    """Returns, for each token of x [..., N], the sum of its experts' outputs times their `weights` [..., top_k].

    `indices` [..., top_k] names the experts. One outside 0 to E - 1, as a remote expert's is, is skipped. An expert is
    a gated MLP with w_gate_up [E, 2H, N], w_down [E, out, H] and the optional biases [E, 2H] and [E, out]. For weights
    that are stored transposed, pass `weight.mT`.

    `gate` says where the gate's and the up projection's rows lie in w_gate_up: in "halves", or "interleaved". With None
    it is [E, H, N], and there is no up projection. `limit` clamps the gate from above and the up projection from both
    sides, `alpha` makes SiLU g sigmoid(alpha g), and `up_offset` is added to the up projection; gpt-oss has 7, 1.702
    and 1.

    With `precision="fp8"`, the GEMMs of the forward and of the input's gradient run in FP8. The weights' gradients
    do not.

    Nothing waits for the GPU, results repeat bit for bit, and only x and the first GEMM's result are saved.
    """
    check_choice("activation", activation, tuple(ACTIVATIONS))
    check_choice("gate", gate, ("halves", "interleaved", None))
    limit = None if limit is None else check_number("limit", limit, low=0)
    alpha, up_offset = check_number("alpha", alpha), check_number("up_offset", up_offset)
    if alpha != 1 and (activation != "silu" or alpha <= 0):
        raise ValueError(f"alpha must be positive, and needs activation='silu'; got {alpha} and {activation!r}")
    if up_offset and gate is None:
        raise ValueError("up_offset needs an up projection, and gate is None")
    form = ExpertGate(activation or "identity", gate or "none", limit, alpha, up_offset)
    layers = ExpertLayer(w_gate_up, b_gate_up), ExpertLayer(w_down, b_down)
    return experts(x, indices, weights, *layers, form, precision)


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    first: ExpertLayer,
    last: ExpertLayer,
    gate: ExpertGate,
    precision: str | None = None,
) -> Tensor:
    x, first, last = cast_for_matmul(x), *(ExpertLayer(*map(cast_for_matmul, layer)) for layer in (first, last))
    check_tensor("x", x, min_dims=1)
    check_tensor("indices", indices, same_device_as=x, dtypes=INDEX_DTYPES)
    if indices.ndim != x.ndim or indices.shape[:-1] != x.shape[:-1]:
        raise ValueError(f"indices must have shape {[*x.shape[:-1], 'top_k']}, got {list(indices.shape)}")
    if indices.numel() > _MAX_PAIRS:
        raise ValueError(f"indices must have at most {_MAX_PAIRS:,} elements, got {indices.numel():,}")
    check_tensor("weights", weights, same_device_as=x, shape=indices.shape)
    _check_layer("gate_up", first, x, None, x.shape[-1])
    (count, rows, _), parts = first.weight.shape, 1 if gate.layout == "none" else 2
    if rows % parts:
        raise ValueError(f"w_gate_up must have shape [E, 2H, N], got {list(first.weight.shape)}")
    _check_layer("down", last, x, count, rows // parts)
    check_precision(precision, x)
    widths = x.shape[-1], *last.weight.shape[1:]
    work = GroupedWork((x, indices, weights, *first, *last), widths, indices.numel() // count)
    out: Tensor = _moe(work, x, indices, weights, first, last, gate, precision)
    return out


def packed_experts(
    x: Tensor, indices: Tensor, weights: Tensor, count: int, first: Any, last: Any, gate: ExpertGate
) -> Tensor:
    """Runs `count` experts with no gradient. Each layer is an `ExpertLayer` with a QuantizedWeight [E * out, in]."""
    width = first.weight.format.cols
    check_tensor("x", x, same_device_as=first.weight.scales, shape=(*indices.shape[:-1], width))
    check_tensor("indices", indices, same_device_as=x, dtypes=INDEX_DTYPES)
    check_tensor("weights", weights, same_device_as=x, shape=indices.shape)
    BackendLog.note({("moe", "triton"), ("quantized_linear", "triton")})
    fields = (each for layer in (first, last) for each in (*map(cast_for_matmul, layer[1:]), *layer.weight))
    forward = importlib.import_module("megawatt.ops.moe.packed").packed_forward
    out: Tensor = forward(x, indices, weights, count, gate, *fields)[0]
    return out


def _check_layer(name: str, layer: ExpertLayer, x: Tensor, count: int | None, width: int) -> None:
    weight, bias, lora_a, lora_b = layer
    check_tensor(f"w_{name}", weight, same_device_as=x, dtypes=(x.dtype,))
    if weight.ndim != 3 or weight.shape[2] != width or (count is not None and len(weight) != count):
        wanted = f"[{'E' if count is None else count}, out, {width}]"
        raise ValueError(f"w_{name} must have shape {wanted}, got {list(weight.shape)}")
    if not weight.numel():
        raise ValueError(f"w_{name} must not be empty, got shape {list(weight.shape)}")
    if bias is not None:
        check_tensor(f"b_{name}", bias, same_device_as=x, shape=weight.shape[:2], dtypes=(x.dtype,))
    if lora_a is not None:
        rank = lora_a.shape[1]
        check_tensor("lora_a", lora_a, same_device_as=x, shape=(len(weight), rank, width), dtypes=(x.dtype,))
        check_tensor("lora_b", lora_b, same_device_as=x, shape=(*weight.shape[:2], rank), dtypes=(x.dtype,))


def _keep(inputs: Tensors, results: Tensors, options: MoeOptions) -> Tensors:
    return inputs[0] if options.saves_input else None, *inputs[1:], *results[1:]


_kernel = KernelOp(
    "megawatt.ops.moe.launchers:moe", MoeOptions, inputs=11, outputs=1, extras=7, keep=_keep, recomputes=True
)


def _run(
    engine: str,
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    first: ExpertLayer,
    last: ExpertLayer,
    gate: ExpertGate,
    precision: str | None,
) -> Tensor:
    saves_input, trains = needs_gradient(first.weight, first.lora_a), needs_gradient(x, weights, *first, *last)
    options = MoeOptions(engine, precision is not None, saves_input, trains, *gate)
    out: Tensor = _kernel(x, indices, weights, *first, *last, options)[0]
    return out


_moe = Dispatcher("moe", *backends(_run, reference.experts))
