"""The rules for activations that are written as several elementwise ops, as GPT-2's GELU is."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from megawatt.graph.rewriter import Rewriter, only_user, single_use
from megawatt.ops.gate.reference import relu2
from megawatt.runtime.ir import Program, Value

# Functions made of these alone are analytic, so two that agree at many points are the same, in their gradients too.
_ANALYTIC = ("add", "sub", "mul", "div", "pow", "square", "neg", "tanh", "erf", "sigmoid")
_KNOWN: tuple[tuple[Callable[..., torch.Tensor], dict[str, str]], ...] = (
    (F.gelu, {}),
    (F.gelu, {"approximate": "tanh"}),
    (F.silu, {}),
)


def decomposed(rewriter: Rewriter, node: Value) -> None:
    end: Value | None = node
    while end is not None and len(sources := _sources(end, nodes := dict[Value, None]())) == 1:
        if (sources[0].dtype, sources[0].shape) != (end.dtype, end.shape):
            return
        probe = torch.cat([torch.linspace(-span, span, 32, dtype=torch.float64, device="cpu") for span in (4, 300)])
        (values,) = Program((), list(sources), list(nodes), [end]).compile()(probe)
        for function, options in _KNOWN:
            if torch.allclose(values, function(probe, **options), 1e-7, 1e-7):
                rewriter.restate(end, function, *sources, **options)
                return
        end = only_user(end, *_ANALYTIC)


def squared_relu(rewriter: Rewriter, node: Value) -> None:
    relu = single_use(node.args[0], "relu")
    if relu is None or not is_square(node):
        return
    # Autocast widens a power, which a linear layer would only narrow again.
    if node.dtype == relu.dtype or all(x.kind == "linear" and x.args[0] is node for x in node.readers):
        rewriter.replace(node, rewriter.insert(node, relu2, relu.args[0], dtype=relu.dtype))


def is_square(value: Value) -> bool:
    return not value.kwargs and {"square": (), "pow": (2,), "mul": value.args[:1]}.get(value.kind) == value.args[1:]


def _sources(value: Value, nodes: dict[Value, None]) -> tuple[Value, ...]:
    """Returns what the value is an analytic function of, and adds the nodes of that function in order."""
    if value.kind not in _ANALYTIC or value.kwargs or len(nodes) > 16:
        return (value,)
    found = {source: None for read in value.reads for source in _sources(read, nodes)}
    nodes[value] = None
    return tuple(found)
