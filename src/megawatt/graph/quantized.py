"""Quantised weights in a program.

In a trace, a node dequantises the weight and an ordinary linear node reads it, so that every rule applies. After the
rules, the quantised weight becomes an operand of its reader, and its dense copy lasts for that one call.
Without gradients, few rows are one node that reads the packed weight.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.graph.rewriter import CASTS, is_float
from megawatt.graph.tracer import Tracer
from megawatt.ops.matmul.formats.op import (
    MAX_FEW_ROWS,
    dequantize,
    fits_packed,
    may_read_packed,
    packed_linear,
    plain_linear,
    quantize_input,
)
from megawatt.ops.matmul.formats.weight import InputQuantization, QuantizedWeight, table_of
from megawatt.runtime.ir import Program, Value, substituted


def trace_table(tracer: Tracer, name: str, device: torch.device) -> Tensor:
    return tracer.leaf(table_of, table_of, name, device, once=True)


def trace_dequantize(tracer: Tracer, weight: QuantizedWeight) -> Tensor:
    return tracer.leaf(dequantize, _like_dense, weight, once=True, kind="dequantize")


def trace_quantize_input(tracer: Tracer, x: Tensor, quantization: InputQuantization) -> Tensor:
    """Adds the rounding of a layer's input to a trace. Layers that round it alike share the node."""
    return tracer.leaf(quantize_input, _like_rounded, x, quantization, once=True, kind="quantize_input")


def trace_linear(tracer: Tracer, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """Adds a linear layer with a quantised weight to a trace."""
    is_free = may_read_packed(x) and fits_packed(x, weight, bias)
    if is_free and tracer.sizes.wrap(x.shape[:-1].numel()) <= MAX_FEW_ROWS:
        packed = tracer.leaf(packed_linear, _like_matmul, x, weight, bias)
        tracer.unshared.add(tracer.value_of(packed))
        return packed
    y: Tensor = tracer.__torch_function__(F.linear, (), (x, trace_dequantize(tracer, weight), bias))
    node, cast = tracer.value_of(y), tracer.value_of(x)
    # Autocast makes the same cast, and without this one the rules see that the layer and its adapter share an input.
    repeats_autocast = torch.is_autocast_enabled(x.device.type) and x.dtype == y.dtype
    if repeats_autocast and cast.kind in CASTS and is_float(cast.args[0], cast):
        node.replace_input_with(cast, cast.args[0])
    tracer.unshared.add(node)
    return y


def with_quantized_operands(program: Program) -> Program:
    """Moves each dequantisation into the calls that read it. It changes the program's nodes."""
    weights = {node: node.args[0] for node in program.nodes if node.kind == "dequantize"}
    if not weights:
        return program
    for node in program.nodes:
        if not weights.keys().isdisjoint(node.reads):
            function = plain_linear if node.kind == "linear" and not node.kwargs else node.target
            args, node.kwargs = substituted((node.args, node.kwargs), weights)
            node.target, node.args, node.kind = _with_dense_weights, (function, *args), ""
    return program.between(program.inputs, program.outputs).copy()


def _with_dense_weights(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*map(_dense, args), **{name: _dense(x) for name, x in kwargs.items()})


def _dense(x: Any) -> Any:
    if type(x) is QuantizedWeight:
        return dequantize(x)
    if isinstance(x, list):
        return list(map(_dense, x))
    return getattr(x, "_make", tuple)(map(_dense, x)) if type(x) is tuple or hasattr(x, "_fields") else x


def _like_dense(weight: QuantizedWeight) -> Tensor:
    rows, cols, _, dtype, *_ = weight.format
    return torch.zeros((rows, cols), dtype=dtype, device=weight.scales.device)


def _like_matmul(x: Value, weight: QuantizedWeight, _bias: Value | None) -> Tensor:
    return torch.zeros((*x.shape[:-1], weight.format.rows), dtype=weight.format.dtype, device=x.device)


def _like_rounded(x: Value, quantization: Any) -> Tensor:
    return torch.zeros(x.shape, dtype=(quantization.static_scale or x).dtype, device=x.device)
