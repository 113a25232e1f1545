"""The launchers of both MLPs. The forward saves the pre-activations, and the backward recomputes the rest."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megawatt.ops.matmul.dispatch import run_gemm
from megawatt.ops.matmul.gemm import Epilogue, empty_matrix
from megawatt.ops.matmul.launchers import output_gemm
from megawatt.ops.matmul.layers import LayerGemms, LinearLayer
from megawatt.ops.matmul.operands import Fp8Layouts
from megawatt.ops.matmul.options import LayerOptions
from megawatt.ops.mlp.kernel import narrow_backward, narrow_forward
from megawatt.ops.mlp.narrow import is_narrow
from megawatt.runtime.autograd import Tensors

_MAX_GROUPED_WEIGHT = 4 << 20  # a smaller gradient is under one wave of tiles, so those of both layers share a launch


def _stays_on_chip(w1: Tensor, w_up: Tensor | None, w2: Tensor, options: LayerOptions) -> bool:
    return (
        is_narrow(w1, w_up, w2, options.fp8, options.dropout) and options.engine != "vendor" and not options.has_extras
    )


def mlp_forward(x: Tensor, residual: Tensor | None, *rest: Any) -> Tensors:
    """Returns y, then pairs: a deferred GEMM's input and scales, the pre-activations, and the transposed FP8 input."""
    w1, b1, w_up, b_up, w2, b2, seed, x_values, x_scales, options = rest
    if _stays_on_chip(w1, w_up, w2, options):
        return narrow_forward(x, residual, w1, b1, w2, b2, options.activation), *[None] * 6
    gemms, y = LayerGemms(options.engine, options.fp8), x.new_empty((*x.shape[:-1], w2.shape[0]))
    layouts = gemms.input_layouts(x, options.saves_input, (x_values, x_scales))
    terms = gemms.forward_terms(layouts, [LinearLayer(w1, b1), *([] if w_up is None else [LinearLayer(w_up, b_up)])])
    epilogue = _epilogue("activate" if w_up is None else "gate", (), seed, options)
    wants = [Fp8Layouts.of_input(forward=True)]
    (hidden,), preactivations = gemms.gemm_layouts(terms, epilogue, wants, x, options.saves_preactivation)
    deferred: Any = hidden.row_major
    if not options.defers_last_gemm:
        output_gemm(y, deferred.values, deferred.scales, w2, b2, residual, options)
        deferred = None, None
    return y, *deferred, *preactivations, *[None] * (2 - len(preactivations)), *gemms.input_extras(layouts)


def mlp_backward(dy: Tensor, *rest: Any) -> Tensors:
    w1, b1, w_up, w2, seed, z, up, x, x_values, x_scales, needs, options = rest
    needs_x, _, needs_w1, needs_b1, needs_w_up, needs_b_up, needs_w2, needs_b2 = needs[:8]
    gemms, last = LayerGemms(options.engine, options.fp8), LinearLayer(w2, None, needs_w2, needs_b2)
    layers = [LinearLayer(w1, b1, needs_w1, needs_b1)]
    if w_up is not None:
        layers.append(LinearLayer(w_up, None, needs_w_up, needs_b_up))
    wants = [Fp8Layouts.of_gradient(needs_x, layer.needs_weight, layer.needs_bias) for layer in layers]
    hidden_wants, needs_dhidden = [Fp8Layouts.of_input(backward=True)] * needs_w2, any(map(any, wants))
    if _stays_on_chip(w1, w_up, w2, options) and (needs_dhidden or hidden_wants):
        wanted = needs_x, needs_w1 or needs_b1, needs_w2
        dx, dz, hidden = narrow_backward(dy, x, w1, b1, w2, options.activation, wanted)
        first_grads = (None, None) if dz is None else gemms.gradients_of(layers[0], dz, x)
        return dx, None, *first_grads, None, None, *gemms.gradients_of(last, dy, hidden)
    if z is None and (needs_dhidden or hidden_wants):
        z = empty_matrix(dy, dy.shape[:-1].numel(), w1.shape[0])
        terms = gemms.forward_terms(gemms.input_layouts(x, False), layers)
        run_gemm(options.engine, terms, Epilogue("plain", [z]))
    preactivations = [z] if up is None else [z, up]

    upstream = [gemms.layouts(dy, Fp8Layouts.of_gradient(needs_dhidden, needs_w2, needs_b2))]
    if needs_dhidden:
        epilogue = _epilogue("activate_grad" if up is None else "gate_grad", preactivations, seed, options)
        grads, _ = gemms.gemm_layouts(gemms.backward_terms(upstream, [last]), epilogue, wants + hidden_wants, dy)
    else:
        epilogue = _epilogue("activate" if up is None else "gate", (), seed, options)
        grads = gemms.epilogue_layouts(preactivations, epilogue, hidden_wants) if hidden_wants else []
    last_input = grads.pop().transposed if hidden_wants else None  # the epilogue's last result
    if not needs_dhidden:
        return *[None] * 6, *gemms.parameter_gradients(upstream, [last], last_input)
    saved = gemms.saved_input(x, x_values, x_scales)
    if options.engine == "sm90" and not options.fp8 and w2.numel() <= _MAX_GROUPED_WEIGHT:
        every = gemms.parameter_gradients(grads + upstream, [*layers, last], *[saved] * len(layers), last_input)
        of_first, last_grads = every[:-2], every[-2:]
    else:
        of_first, last_grads = (), gemms.parameter_gradients(upstream, [last], last_input)
    del last_input
    dx = gemms.input_gradient(grads, layers, dy.shape[:-1]) if needs_x else None
    of_first = of_first or gemms.parameter_gradients(grads, layers, saved)
    return dx, None, *of_first, *[None] * (4 - len(of_first)), *last_grads


def _epilogue(kind: str, inputs: Sequence[Tensor], seed: Tensor | None, options: LayerOptions) -> Epilogue:
    return Epilogue(kind, (), inputs, options.activation, options.dropout, seed)
