"""Reads what an expert computes between its two GEMMs from the traced operations."""

import math
from typing import Any

from megawatt.graph.rewriter import ACTIVATIONS, activation_of, operands
from megawatt.ops.moe.options import ExpertGate
from megawatt.runtime.ir import Value


def gate_between(z: Value, hidden: Value) -> ExpertGate | None:
    """Returns the gate that makes `hidden` from the first GEMM's result z, if `ops.moe` has it."""
    activation, alpha, source = _activation(hidden)
    if source is z:
        return ExpertGate(activation, "none", alpha=alpha)
    for activated, up in operands(hidden, "mul"):
        activation, alpha, gate = _activation(_before_clamp(activated, -math.inf, math.inf))
        up, offset = _before_scalar(up, "add", 0.0)
        limit = _bounds_of(gate)[1]
        layout = _layout_of(z, _before_clamp(gate, -math.inf, limit), _before_clamp(up, -limit, limit))
        if layout is not None and limit >= 0 and (limit == math.inf or _bounds_of(up) == (-limit, limit)):
            return ExpertGate(activation, layout, None if limit == math.inf else float(limit), alpha, offset)
    return None


def _activation(value: Any) -> tuple[str, float, Any]:
    """Returns the activation that made a value, the factor within its sigmoid, and its input."""
    if not isinstance(value, Value):
        return "identity", 1.0, None
    if value.kind in ACTIVATIONS:
        return activation_of(value), 1.0, value.args[0]
    if value.kind == "square" and value.args[0].kind == "relu":
        return "relu2", 1.0, value.args[0].args[0]
    for x, sigmoid in operands(value, "mul"):
        if getattr(sigmoid, "kind", None) == "sigmoid":
            scaled, alpha = _before_scalar(sigmoid.args[0], "mul", 1.0)
            if scaled is x and alpha > 0:
                return "silu", alpha, x
    return "identity", 1.0, None


def _before_scalar(value: Any, kind: str, neutral: float) -> tuple[Any, float]:
    pairs = ((x, float(number)) for x, number in operands(value, kind) if type(number) in (int, float))
    return next(pairs, (value, neutral))


def _bounds_of(value: Any) -> tuple[float, float]:
    """Returns the bounds of a clamp by numbers, and infinite ones for any other value."""
    low, high = value.bind_arguments(input=None, min=None, max=None)[1:] if _is_clamp(value) else (None, None)
    return -math.inf if low is None else low, math.inf if high is None else high


def _before_clamp(value: Any, low: float, high: float) -> Any:
    return value.args[0] if _is_clamp(value) and _bounds_of(value) == (low, high) else value


def _is_clamp(value: Any) -> bool:
    return isinstance(value, Value) and value.kind == "clamp" and len(value.reads) == 1


def _layout_of(z: Value, gate: Any, up: Any) -> str | None:
    if not (isinstance(gate, Value) and isinstance(up, Value)):
        return None
    if gate.kind == up.kind == "__getitem__":
        parts = [(x.args[0], x.args[1]) for x in (gate, up)]
        is_interleaved = parts == [(z, (..., slice(None, None, 2))), (z, (..., slice(1, None, 2)))]
        return "interleaved" if is_interleaved else None
    if gate.kind == up.kind == "item" and (chunks := gate.args[0]).kind == "chunk":
        is_halved = chunks.bind_arguments(input=None, chunks=None, dim=0) in ((z, 2, -1), (z, 2, z.ndim - 1))
        return "halves" if is_halved and (gate.args, up.args) == ((chunks, 0), (chunks, 1)) else None
    return None
