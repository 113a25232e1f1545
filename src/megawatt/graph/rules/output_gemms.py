"""The rules for the last GEMM of a large denoiser's residual branch, where no gradient is needed.

Its epilogue takes the gate and the residual, so the next norm moves half as many bytes. In training they stay in that
norm, whose backward applies the gate in passing.
"""

from typing import Any

import torch
from torch import Tensor

from megawatt.graph.rewriter import Rewriter, operands, single_use
from megawatt.graph.rules.layers import MLP, layer_of, precision_of
from megawatt.graph.rules.modulation import after_narrowing, gated_sum_at
from megawatt.ops.matmul.op import output_projection
from megawatt.ops.matmul.options import OutputExtras
from megawatt.ops.matmul.reference import with_extras
from megawatt.runtime.ir import Value

KIND = "branch_sum"
MIN_ELEMENTS = 1 << 23  # a smaller result stays in L2 for the norm


def claim(rewriter: Rewriter, node: Value) -> None:
    """Turns residual + gate * layer into one node, so that no norm's rule takes the sum."""
    total = after_narrowing(node)
    if total.requires_grad or total.ndim != 3 or total.shape.numel() < MIN_ELEMENTS or _is_two_layers(rewriter, node):
        return
    if not any(patch.pattern == "block" for patch in node.scope) or (summed := gated_sum_at(total)) is None:
        return
    z, residual, gate = summed
    if gate is None and not _is_layer(rewriter, z):
        z, residual = residual, z  # type: ignore[assignment]
    is_by_sample = gate is None or (gate.shape[1] == 1 and gate.dtype in (total.dtype, torch.float32))
    is_gemm = _is_layer(rewriter, z) or _is_two_layers(rewriter, single_use(z, "add"))
    if is_gemm and is_by_sample and residual and z.dtype == residual.dtype == total.dtype:
        rewriter.fuse([total], _run_sum, z, residual, gate).note(kind=KIND)


def into_gemm(rewriter: Rewriter, node: Value) -> None:
    """Gives a claimed sum to the layer or the MLP before it."""
    z, residual, gate = node.args
    if single_use(z, MLP):
        if (extras := _extras(rewriter, gate, z.kwargs["residual"])) is not None:
            rewriter.fuse([node], z.target, *z.args, **z.kwargs | {"residual": residual, "extras": extras})
        return
    for last, other in operands(single_use(z, "add"), "add")[:1] or [(z, None)]:
        if _is_layer(rewriter, last) and (extras := _extras(rewriter, gate, other)) is not None:
            layer: Any = layer_of(rewriter, last)
            rewriter.fuse([node], output_projection, *layer, residual, precision_of(rewriter, last), extras)


def _extras(rewriter: Rewriter, gate: Value | None, other: Value | None) -> Any:
    """Returns the `OutputExtras` that add `other` before the gate, or None if it is no layer that they take."""
    if other is None:
        return OutputExtras(gate)  # type: ignore[arg-type]
    layer = layer_of(rewriter, single_use(other, "linear"))
    fits = layer and layer.bias is None and layer.x.dtype == layer.weight.dtype == other.dtype
    return OutputExtras(gate, *layer[:2]) if layer and fits else None  # type: ignore[arg-type]


def _is_layer(rewriter: Rewriter, value: Any) -> bool:
    return layer_of(rewriter, single_use(value, "linear")) is not None


def _is_two_layers(rewriter: Rewriter, value: Any) -> bool:
    return any(_is_layer(rewriter, first) and _is_layer(rewriter, second) for first, second in operands(value, "add"))


def _run_sum(z: Tensor, residual: Tensor, gate: Tensor | None) -> Tensor:
    return with_extras(z, residual, OutputExtras(gate), None)
