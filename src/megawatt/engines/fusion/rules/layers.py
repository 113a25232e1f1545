"""Linear layers over tokens: MLPs, GEGLU, and a layer with its activation or its residual."""

from typing import Any

from torch import Tensor

from megawatt.engines.fusion.program import Step, Value
from megawatt.engines.fusion.sheet import Chain, Sheet, activation_of
from megawatt.ops.gate.op import geglu
from megawatt.ops.matmul.op import linear
from megawatt.ops.mlp.op import feed_forward


def layer_of(step: Step | None) -> tuple[Value, Value, Value | None] | None:
    """x, the weight and the bias. A layer over one vector for each sample has nothing to gain."""
    if step is None:
        return None
    x, weight, bias = step.bound(input=None, weight=None, bias=None)
    fits = x.ndim >= 3 and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    return (x, weight, bias) if fits else None


def mlp(sheet: Sheet, step: Step) -> None:
    if (first := layer_of(step)) is None:
        return
    chain = Chain(sheet, step)
    kind = chain.activation()
    gated = kind is None
    if gated and (kind := _gate_of_halves(chain)) is None:
        return
    closing = sheet.user(chain.end, "linear")
    if closing is not None and (last := layer_of(closing)) is not None and last[0] is chain.end:
        chain.take(closing)
        arguments = *first, gated, last[1:], kind, chain.operand("add", chain.is_twin), sheet.precision
        sheet.fuse(chain.steps, _run_mlp, *arguments, outputs=[chain.end])


def gate(sheet: Sheet, step: Step) -> None:
    """GEGLU alone, as between layers with adapters."""
    chain = Chain(sheet, step)
    if (up := chain.operand("mul", chain.is_twin)) is not None:
        sheet.fuse(
            chain.steps, _run_gate, step.args[0], up, step.kwargs.get("approximate", "none"), outputs=[chain.end]
        )


def activated(sheet: Sheet, step: Step) -> None:
    if (layer := layer_of(step)) is not None:
        chain = Chain(sheet, step)
        kind, residual = chain.activation(), chain.operand("add", chain.is_twin)
        if len(chain.steps) > 1:
            sheet.fuse(chain.steps, _run_layer, *layer, kind, residual, outputs=[chain.end])


def _gate_of_halves(chain: Chain) -> str | None:
    """first half * activation(second half)"""
    sheet, whole = chain.sheet, chain.end
    split = sheet.user(whole, "chunk")
    if (
        split is None
        or [half and half.shape for half in split.outputs] != [(*whole.shape[:-1], whole.shape[-1] / 2)] * 2
    ):
        return None
    up, second = filter(None, split.outputs)
    if len(sheet.users[up]) != 1 or (activation := sheet.user(second, "gelu", "silu")) is None:
        return None
    chain.take(split)
    chain.take(activation)
    return activation_of(activation) if chain.operand("mul", lambda other: other is up) else None


def _run_mlp(
    x: Tensor, weight: Tensor, bias: Any, gated: bool, last: Any, kind: str, added: Any, precision: Any
) -> Any:
    up, first = None, (weight, bias)
    if gated:
        up, first = zip(weight.chunk(2), (None, None) if bias is None else bias.chunk(2), strict=True)
    return feed_forward(x, first, up, last, kind, 0.0, added, precision)


def _run_gate(x: Tensor, up: Tensor, approximate: str) -> Tensor:
    return geglu(x, up, approximate=approximate)


def _run_layer(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str | None, residual: Tensor | None) -> Tensor:
    return linear(x, weight, bias, activation=kind, residual=residual)
