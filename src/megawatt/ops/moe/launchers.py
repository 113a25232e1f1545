"""The launchers of the experts, after SonicMoE. No tensor of a row for each pair and the tokens' width is saved."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.matmul.gemm import Epilogue, Groups, Rows, empty_matrix
from megawatt.ops.matmul.grouped.dispatch import is_column_major, k_grouped, m_grouped
from megawatt.ops.moe.kernel.gate import run_gate
from megawatt.ops.moe.kernel.routing import Routing, route
from megawatt.ops.moe.kernel.sums import combine, expert_sums, score_gradients
from megawatt.ops.moe.options import ExpertGate, MoeOptions
from megawatt.runtime.autograd import Tensors
from megawatt.tiles.rows import as_rows


def moe_forward(x: Tensor, indices: Tensor, weights: Tensor, *rest: Any) -> Tensors:
    """Returns the output, the first GEMM's result if it is saved, and the routing."""
    w1, b1, w2, b2, options = rest
    routing = route(indices, weights, len(w1))
    hidden, z = _hidden(Rows(as_rows(x), routing.tokens), w1, _by_rows(b1), routing, options)
    y = _product(options.engine, Rows(hidden), w2.mT, _by_rows(b2), routing)
    del hidden
    out = combine(y, routing, x.shape[:-1], is_weighted=True)
    return out, z if options.saves_preactivation else None, *routing.groups, *routing[1:]


def _hidden(
    x: Rows, w1: Tensor, b1: Tensor | None, routing: Routing, options: MoeOptions
) -> tuple[Tensor, Tensor | None]:
    gate, width = options.gate, w1.shape[1] // (1 if options.layout == "none" else 2)
    hidden = empty_matrix(x.values, x.length, width)
    # The Hopper epilogue takes the two halves of a weight that is contiguous along K.
    if not _fits_an_epilogue(gate) or w1.stride(2) != 1:
        z = _product(options.engine, x, w1.mT, b1, routing)
        run_gate(z, hidden, routing, gate)
        return hidden, z
    saved = empty_matrix(hidden, x.length, 2 * width) if options.saves_preactivation else None
    layers = [(w1[:, half].mT, None if b1 is None else b1[:, half]) for half in (slice(width), slice(width, None))]
    outputs = [hidden, *(() if saved is None else saved.split(width, 1))]
    m_grouped(options.engine, x, layers, routing.groups, Epilogue("gate", outputs, (), gate.activation))
    return hidden, saved


def moe_backward(dout: Tensor, x: Tensor | None, indices: Tensor, weights: Tensor, *rest: Any) -> Tensors:
    w1, w2, b2, z, ends, order, tokens, scores, rows, needs, options = rest
    needs_x, _, needs_weights, needs_w1, needs_b1, needs_w2, needs_b2 = needs
    engine, routing = options.engine, Routing(Groups(ends, order), tokens, scores, rows)
    dy = Rows(as_rows(dout), tokens)
    db2 = expert_sums(dy, routing, is_weighted=True) if needs_b2 else None
    if z is None:
        return *[None] * 6, db2
    dz, scored_hidden, partials = _through_the_gate(dy, w2, z, routing, needs_w2, options)
    dweights = score_gradients(partials, routing, weights, indices, dy.values, _by_rows(b2)) if needs_weights else None
    dw2 = k_grouped(engine, dy, Rows(scored_hidden[0]), routing.groups, is_column_major(w2)) if needs_w2 else None
    # The rows' gradients are freed before the larger weight's is allocated.
    del scored_hidden
    dx = combine(_product(engine, Rows(dz), w1, None, routing), routing, dout.shape[:-1], False) if needs_x else None
    dw1 = None
    if needs_w1 and x is not None:
        dw1 = k_grouped(engine, Rows(dz), Rows(as_rows(x), tokens), routing.groups, is_column_major(w1))
    return dx, None, dweights, dw1, expert_sums(Rows(dz), routing, is_weighted=False) if needs_b1 else None, dw2, db2


def _through_the_gate(
    dy: Rows, w2: Tensor, z: Tensor, routing: Routing, wants_hidden: bool, options: MoeOptions
) -> tuple[Tensor, Sequence[Tensor], Tensor]:
    """Returns the gradient of z, the hidden values times their scores if wanted, and the scores' partial gradients."""
    dz, width = empty_matrix(z, *z.shape), w2.shape[2]
    if _fits_an_epilogue(options.gate):
        hidden = [empty_matrix(z, len(z), width)] if wants_hidden else []
        outputs, inputs = [*dz.split(width, 1), *hidden], z.split(width, 1)
        epilogue = Epilogue("scored_gate_grad", outputs, inputs, options.activation, scores=routing.scores)
        partials = m_grouped(options.engine, dy, [(w2, None)], routing.groups, epilogue)
    else:
        hidden = [_product(options.engine, dy, w2, None, routing)]
        partials = run_gate(z, hidden[0], routing, options.gate, dz)
    return dz, hidden[:wants_hidden], z.new_empty((0, 0), dtype=torch.float32) if partials is None else partials


def _product(engine: str, a: Rows, b: Tensor, bias: Tensor | None, routing: Routing) -> Tensor:
    out = empty_matrix(a.values, a.length, b.shape[2])
    m_grouped(engine, a, [(b, bias)], routing.groups, Epilogue("plain", [out]))
    return out


def _fits_an_epilogue(gate: ExpertGate) -> bool:
    return gate == ExpertGate(gate.activation) and gate.activation != "relu2"


def _by_rows(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else as_rows(bias)
