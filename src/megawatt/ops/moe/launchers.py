"""The launchers of the experts, after SonicMoE. No tensor of a row for each pair and the tokens' width is saved."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.ops.matmul.gemm import FP8_BLOCK, Epilogue, GemmTerm, Rows, empty_matrix, is_column_major
from megawatt.ops.matmul.grouped.dispatch import k_grouped, m_grouped
from megawatt.ops.matmul.layers import LayerGemms
from megawatt.ops.matmul.operands import Fp8Layouts, term_of
from megawatt.ops.moe.kernel.gate import run_gate
from megawatt.ops.moe.kernel.routing import Routing, route
from megawatt.ops.moe.kernel.sums import combine, expert_sums, score_gradients
from megawatt.ops.moe.options import ExpertGate, ExpertLayer, LayerNeeds
from megawatt.runtime.autograd import Tensors
from megawatt.tiles.rows import as_rows

_THIN_ENGINE = "triton"  # an adapter's own GEMMs only stream the rows


class ExpertGemms(NamedTuple):
    engine: str
    fp8: bool
    routing: Routing
    gate: ExpertGate

    @property
    def fuses_gate(self) -> bool:
        return self.gate == ExpertGate(self.gate.activation)

    def term(self, a: Rows, b: Tensor, bias: Tensor | None = None) -> GemmTerm:
        """Returns the term of a and b [E, K, N]. In FP8, a token is quantised once, and gathered with its scales."""
        if not self.fp8:
            return GemmTerm(a.values, b, bias)
        gemms = LayerGemms(self.engine, True)
        return term_of(gemms.layouts(a.values, Fp8Layouts(row_major=1)).row_major, gemms.grouped_operand(b), bias)

    def matmul(self, a: Rows, b: Tensor, bias: Tensor | None = None, adapter: GemmTerm | None = None) -> Tensor:
        out = empty_matrix(a.values, a.length, b.shape[2])
        m_grouped(self.engine, [self.term(a, b, bias)], self.routing.ends, Epilogue("plain", [out]), a.sources, adapter)
        return out

    def adapter_term(self, rows: Rows, inner: Tensor | None, outer: Tensor | None) -> GemmTerm | None:
        """Returns the term (rows innerᵀ) outerᵀ of an adapter, with its first matmul computed."""
        if inner is None or outer is None:
            return None
        return GemmTerm(self._replace(engine=_THIN_ENGINE, fp8=False).matmul(rows, inner.mT), outer.mT)

    def backward_term(self, dy: Rows, layer: ExpertLayer) -> GemmTerm | None:
        """Returns the adapter's share of the gradient of a layer's input."""
        a, b = layer.lora_a, layer.lora_b
        return None if a is None or b is None else self.adapter_term(dy, b.mT, a.mT)

    def hidden(
        self, x: Rows, layer: ExpertLayer, adapter: GemmTerm | None, saves: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the hidden values, and the first GEMM's result if it `saves` that."""
        weight, bias = layer.weight, layer.bias
        width = weight.shape[1] // (1 if self.gate.layout == "none" else 2)
        hidden = empty_matrix(x.values, x.length, width)
        # The epilogue takes the two halves of a weight that is contiguous along K, if they share no FP8 scale.
        if not self.fuses_gate or (width % FP8_BLOCK if self.fp8 else weight.stride(2) != 1):
            z = self.matmul(x, weight.mT, bias, adapter)
            run_gate(z, hidden, self.routing, self.gate)
            return hidden, z if saves else None
        saved = empty_matrix(hidden, x.length, 2 * width) if saves else None
        whole = self.term(x, weight.mT, bias)
        halves = [_columns_of(whole, first, width) for first in (0, width)]
        epilogue = Epilogue(
            "gate", [hidden, *(() if saved is None else saved.split(width, 1))], (), self.gate.activation
        )
        m_grouped(self.engine, halves, self.routing.ends, epilogue, x.sources, adapter)
        return hidden, saved

    def through_gate(
        self, dy: Rows, weight: Tensor, adapter: GemmTerm | None, z: Tensor, wants_hidden: bool
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Returns z's gradient, the hidden values times their scores if wanted, and the scores' partial gradients."""
        dz, width = empty_matrix(z, *z.shape), weight.shape[2]
        if self.fuses_gate:
            hidden = empty_matrix(z, len(z), width) if wants_hidden else None
            outputs = [*dz.split(width, 1), *(() if hidden is None else (hidden,))]
            epilogue = Epilogue("scored_gate_grad", outputs, z.split(width, 1), self.gate.activation)
            epilogue = epilogue._replace(scores=self.routing.scores)
            partials = m_grouped(self.engine, [self.term(dy, weight)], self.routing.ends, epilogue, dy.sources, adapter)
        else:
            hidden = self.matmul(dy, weight, None, adapter)
            partials = run_gate(z, hidden, self.routing, self.gate, dz)
        partials = z.new_empty((0, 0), dtype=torch.float32) if partials is None else partials
        return dz, hidden if wants_hidden else None, partials

    def parameter_gradients(
        self, layer: ExpertLayer, needs: LayerNeeds, dy: Rows, x: Any, reduced: Any, adapter: Any
    ) -> Tensors:
        """Returns the gradient of each of the layer's tensors. `reduced` is x lora_aᵀ, and `adapter` the backward term.

        The last layer's dy is gathered and not yet weighted, so its x and `reduced` come with their scores applied.
        """
        ends = self.routing.ends
        return (
            k_grouped(self.engine, dy, x, ends, is_column_major(layer.weight)) if needs.weight else None,
            expert_sums(dy, self.routing, is_weighted=dy.sources is not None) if needs.bias else None,
            k_grouped(_THIN_ENGINE, x, Rows(adapter.a), ends).mT if needs.lora_a else None,
            k_grouped(_THIN_ENGINE, dy, Rows(reduced), ends) if needs.lora_b else None,
        )


def moe_forward(x: Tensor, indices: Tensor, weights: Tensor, *rest: Any) -> Tensors:
    """Returns the output, the first GEMM's result if it is saved, each adapter's first matmul, and the routing."""
    (first, last), options = _layers_in(rest), rest[-1]
    routing = route(indices, weights, len(first.weight))
    gemms, rows = ExpertGemms(options.engine, options.fp8, routing, options.gate), Rows(as_rows(x), routing.tokens)
    first_adapter = gemms.adapter_term(rows, first.lora_a, first.lora_b)
    hidden, z = gemms.hidden(rows, first, first_adapter, options.saves_preactivation)
    last_adapter = gemms.adapter_term(Rows(hidden), last.lora_a, last.lora_b)
    y = gemms.matmul(Rows(hidden), last.weight.mT, last.bias, last_adapter)
    del hidden
    reduced = (None if term is None else term.a for term in (first_adapter, last_adapter))
    return combine(y, routing, x.shape[:-1], is_weighted=True), z, *reduced, *routing


def moe_backward(dout: Tensor, x: Tensor | None, indices: Tensor, weights: Tensor, *rest: Any) -> Tensors:
    first, last = _layers_in(rest)
    z, first_reduced, last_reduced, ends, tokens, scores, rows, needs, options = rest[8:]
    (needs_x, _, needs_weights), first_needs, last_needs = needs[:3], LayerNeeds(*needs[3:7]), LayerNeeds(*needs[7:])
    routing, dy = Routing(ends, tokens, scores, rows), Rows(as_rows(dout), tokens)
    gemms = ExpertGemms(options.engine, options.fp8, routing, options.gate)

    adapter = gemms.backward_term(dy, last)
    dz, hidden, partials = gemms.through_gate(dy, last.weight, adapter, z, last_needs.weight or last_needs.lora_a)
    dweights = score_gradients(partials, routing, weights, indices, dy.values, last.bias) if needs_weights else None
    scored = (last_reduced * scores[:, None]).to(z.dtype) if last_needs.lora_b else None
    last_grads = gemms.parameter_gradients(
        last, last_needs, dy, None if hidden is None else Rows(hidden), scored, adapter
    )
    del hidden

    # The gradient of x's rows is freed before that of the larger weight is allocated.
    adapter, dx = gemms.backward_term(Rows(dz), first), None
    if needs_x:
        dx = combine(gemms.matmul(Rows(dz), first.weight, None, adapter), routing, dout.shape[:-1], is_weighted=False)
    gathered = None if x is None else Rows(as_rows(x), tokens)
    first_grads = gemms.parameter_gradients(first, first_needs, Rows(dz), gathered, first_reduced, adapter)
    return dx, None, dweights, *first_grads, *last_grads


def _columns_of(term: GemmTerm, first: int, count: int) -> GemmTerm:
    b, bias = (None if x is None else x[..., first : first + count] for x in (term.b, term.bias))
    b_scales = None if term.b_scales is None else term.b_scales[..., first // FP8_BLOCK :]
    return term._replace(b=b, bias=bias, b_scales=b_scales)  # type: ignore[arg-type]


def _layers_in(tensors: Sequence[Any]) -> list[ExpertLayer]:
    layers = ExpertLayer(*tensors[:4]), ExpertLayer(*tensors[4:8])
    return [layer._replace(bias=None if layer.bias is None else as_rows(layer.bias)) for layer in layers]
