"""Finds DoRA: base(x) + (c - 1) xd Wᵀ + c scale up(down(xd)), where xd = dropout(x) and c = m / |W + scale up down|."""

from typing import Any, NamedTuple

from megawatt.graph.rewriter import Rewriter, before_casts, dropout_of, operands
from megawatt.graph.rules.layers import LinearOperands, layer_of
from megawatt.runtime.ir import Value


class Adapter(NamedTuple):
    down: Value
    up: Value
    magnitude: Value | None  # DoRA's
    scale: float
    dropout: float


def scaled(value: Any) -> tuple[Any, float]:
    """Returns x and s for x * s with a number s, and otherwise the value and 1."""
    return next(((x, float(s)) for x, s in operands(value, "mul") if isinstance(s, int | float)), (value, 1.0))


def dora_of(rewriter: Rewriter, main: Value, base: LinearOperands, change: Any) -> Adapter | None:
    """Returns the adapter, if `change` is what DoRA adds to the base layer's output."""
    for of_base, of_adapter in operands(change, "add")[:1]:
        of_adapter, scale = scaled(of_adapter)
        for (less_one, matmul), (ratio, low_rank) in zip(
            operands(of_base, "mul")[:1], operands(of_adapter, "mul")[:1], strict=False
        ):
            chain = low_rank_of(rewriter, low_rank)
            if chain is None or operands(less_one, "sub")[:1] != ((ratio, 1),):
                return None
            dropped, down, up = chain
            x, rate = dropout_of(dropped, rewriter.options, is_shared=True)
            magnitude = _magnitude_of(rewriter, ratio, base.weight, (down, up), scale)
            if (
                magnitude
                and before_casts(x) is before_casts(base.x)
                and _is_base_matmul(rewriter, matmul, main, base, dropped)
            ):
                return Adapter(down, up, magnitude, scale, rate)
    return None


def low_rank_of(rewriter: Rewriter, value: Any) -> tuple[Value, Value, Value] | None:
    """Returns x, down and up for up(down(x))."""
    up = layer_of(rewriter, value)
    down = up and layer_of(rewriter, up.x)
    return None if not up or not down or up.bias or down.bias else (down.x, down.weight, up.weight)


def _is_base_matmul(rewriter: Rewriter, value: Any, main: Value, base: LinearOperands, dropped: Value) -> bool:
    """Returns whether the value is dropped Wᵀ, which without dropout is the base layer's output less its bias."""
    if dropped.kind != "dropout":
        minuend, bias = next(iter(operands(value, "sub")), (value, None))
        return before_casts(minuend) is main and bias is base.bias
    layer = layer_of(rewriter, value)
    return layer is not None and (layer.x, layer.bias) == (dropped, None) and _root(layer.weight) == _root(base.weight)


def _magnitude_of(rewriter: Rewriter, ratio: Any, weight: Value, factors: tuple[Value, Value], scale: float) -> Any:
    is_row = isinstance(ratio, Value) and ratio.kind == "reshape" and ratio.shape == (1, weight.shape[0])
    for magnitude, detached in operands(ratio.args[0] if is_row else None, "div")[:1]:
        norm = _root(detached)[0] if getattr(detached, "kind", None) == "detach" else None
        if norm is None or norm.kind != "linalg_norm" or norm.args[1:] or norm.kwargs != {"dim": 1}:
            return None
        for whole, change in operands(norm.args[0], "add")[:1]:
            change, own_scale = scaled(change)
            matmul, is_transposed = _root(change)
            chain = low_rank_of(rewriter, matmul)
            is_adapter = chain is not None and chain[0].kind == "eye" and chain[1:] == factors and is_transposed
            if is_adapter and own_scale == scale and _root(whole) == _root(weight):
                return magnitude if getattr(magnitude, "shape", None) == norm.shape else None
    return None


def _root(matrix: Any) -> tuple[Any, bool]:
    """Returns what a matrix is a cast, a detached view or a transpose of, and whether it is transposed."""
    is_transposed = False
    while getattr(matrix := before_casts(matrix), "kind", None) in ("T", "t", "detach"):
        is_transposed ^= matrix.kind != "detach"
        matrix = matrix.args[0]
    return matrix, is_transposed
