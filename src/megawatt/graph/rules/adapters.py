"""The rule for linear layers with LoRA adapters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.graph.rewriter import CASTS, Chain, Rewriter, dropout_of, is_float, is_returned, operands, single_use
from megawatt.graph.rules.layers import LinearOperands, is_in_attention_or_mlp, layer_of
from megawatt.nn.linear import is_worth_calling
from megawatt.ops.matmul.gemm import MAX_TERMS
from megawatt.ops.matmul.lora import reference
from megawatt.ops.matmul.lora.op import adapted_linears
from megawatt.ops.matmul.lora.reference import AdaptedLayer, Adapters
from megawatt.ops.precision import matmul_dtype
from megawatt.ops.seed import draw_seed
from megawatt.runtime.ir import Value


class _Match(NamedTuple):
    main: Value  # the base layer's output
    base: LinearOperands
    down: Value
    up: Value
    scale: float
    dropout: float
    out: Value

    def shared(self) -> tuple[Any, ...]:
        """Returns what the layers of one call must have in common."""
        dtypes = self.down.dtype, self.main.dtype, self.out.dtype
        return before_casts(self.base.x), self.main.scope, self.down.shape, *dtypes, self.scale, self.dropout


def adapter(rewriter: Rewriter, node: Value) -> None:
    """Fuses linear(x) + scale * up(down(dropout(x))), as LoRA computes it, for all such layers that read one x."""
    if not rewriter.options.has_dynamic_sizes or (first := _match(rewriter, node)) is None:
        return
    later = (_match(rewriter, each) for each in rewriter.graph.nodes if each.kind == "add" and each > node)
    group = [first, *(other for other in later if other and other.shared() == first.shared())][:MAX_TERMS]
    outputs, residual = [each.out for each in group], None
    # Within a block, the norm that follows takes the sum.
    if len(group) == 1 and first.out.dtype == first.main.dtype and any(map(is_returned, first.out.readers)):
        chain = Chain(first.out)
        residual, outputs = chain.operand("add", chain.matches_end), [chain.end]
    adapters = (first.scale, first.dropout, *(_next_masks(rewriter, first.base.x) if first.dropout else ()))
    layers = [(each.base.weight, each.base.bias, each.down, each.up) for each in group]
    precision = rewriter.precision if is_in_attention_or_mlp(first.main) else None
    rewriter.fuse(outputs, _run, first.base.x, layers, adapters, residual, precision, first.out.dtype)


def before_casts(value: Any) -> Any:
    while is_float(value, value) and value.kind in (*CASTS, "clone") and is_float(value.args[0], value):
        value = value.args[0]
    return value


def _match(rewriter: Rewriter, node: Value) -> _Match | None:
    for result, delta in operands(node, "add"):
        main, delta = _only_through_casts(result), _only_through_casts(delta)
        scaled = [(x, s) for x, s in operands(single_use(delta, "mul"), "mul") if isinstance(s, int | float)]
        delta, scale = scaled[0] if scaled else (delta, 1.0)
        base, up = layer_of(rewriter, single_use(main, "linear")), layer_of(rewriter, single_use(delta, "linear"))
        down = up and layer_of(rewriter, single_use(up.x, "linear"))
        if base is None or up is None or down is None or up.bias or down.bias or up.weight.dtype != down.weight.dtype:
            continue
        (source, rate), chain = dropout_of(down.x, rewriter.options), Chain(node)
        if node.dtype != result.dtype:
            chain.take(*CASTS)
        is_alike = (chain.end.dtype, chain.end.shape, delta.shape) == (result.dtype, main.shape, main.shape)
        # Beside a narrower base layer, the adapter would lose the precision of its input or of its result.
        is_narrowed = delta.dtype != main.dtype and not result.dtype == before_casts(base.x).dtype == main.dtype
        reads_x = before_casts(source) is before_casts(base.x)
        if is_alike and reads_x and not is_narrowed and delta.dtype in (main.dtype, torch.float32) and rate < 1:
            return _Match(main, base, down.weight, up.weight, float(scale), rate, chain.end)
    return None


def _only_through_casts(value: Any) -> Any:
    while single_use(value, *CASTS, "clone") and is_float(value.args[0], value):
        value = value.args[0]
    return value


def _next_masks(rewriter: Rewriter, x: Value) -> tuple[Value, int]:
    """Returns the program's one seed, which saves a launch for each call, and the first of its unused masks."""
    seed = next((node for node in rewriter.graph.nodes if node.target is draw_seed), None)
    if seed is None:
        like = next(value for value in rewriter.graph.nodes if is_float(value, x))  # a weight
        with rewriter.graph.inserting_before(next(node for node in rewriter.graph.nodes if not node.is_input)):
            seed = rewriter.graph.call(draw_seed, (like,), kind="seed", is_random=True)
    return seed, MAX_TERMS * len(seed.users)


def _run(
    x: Tensor,
    layers: Sequence[Any],
    adapters: Sequence[Any],
    residual: Tensor | None,
    precision: str | None,
    dtype: torch.dtype,
) -> Any:
    run = adapted_linears if is_worth_calling("linear", x, precision) else reference.adapted_linears
    outputs = run(
        x.to(matmul_dtype(x)), list(map(AdaptedLayer._make, layers)), Adapters(*adapters), residual, precision
    )
    outputs = [y.to(dtype) for y in outputs]
    return outputs if len(outputs) > 1 else outputs[0]
