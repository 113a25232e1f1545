"""Quantised weights in a program.

In a trace, a node dequantises the weight and an ordinary linear node reads it, so that every rule applies. After the
rules, the quantised weight becomes an operand of its reader, and its dense copy lasts for that one call.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.graph.rewriter import CASTS, is_float
from megawatt.graph.tracer import Tracer
from megawatt.ops.matmul.formats.op import dequantize, plain_linear
from megawatt.ops.matmul.formats.weight import QuantizedWeight
from megawatt.runtime.ir import Program, substituted


def trace_dequantize(tracer: Tracer, weight: QuantizedWeight) -> Tensor:
    return tracer.leaf(dequantize, _like_dense, weight, once=True, kind="dequantize")


def trace_linear(tracer: Tracer, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """Adds a linear layer with a quantised weight to a trace."""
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
