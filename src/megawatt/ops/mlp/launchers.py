"""Both directions of either MLP. It keeps its first layers' outputs, and the backward makes the rest again."""

from typing import Any

from torch import Tensor

from megawatt.ops.matmul.dispatch import run_gemm
from megawatt.ops.matmul.gemm import Epilogue, empty_matrix
from megawatt.ops.matmul.layers import LayerGemms, LinearLayer, closing_epilogue
from megawatt.ops.matmul.operands import Forms, Fp8Layouts, Operand
from megawatt.ops.matmul.options import LayerOptions
from megawatt.ops.mlp.kernel import narrow_backward, narrow_forward
from megawatt.ops.mlp.narrow import is_narrow
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.replay.cache import planned


def _stays_on_chip(w1: Tensor, w_up: Tensor | None, w2: Tensor, options: LayerOptions) -> bool:
    return is_narrow(w1, w_up, w2, options.fp8, options.dropout) and options.engine != "vendor"


def mlp_forward(x: Tensor, residual: Tensor | None, *rest: Any) -> Tensors:
    w1, b1, w_up, b_up, w2, b2, seed, *ready, options = rest
    if _stays_on_chip(w1, w_up, w2, options):
        return narrow_forward(x, residual, w1, b1, w2, b2, options.activation), *[None] * 6
    products, y = LayerGemms(options.engine, options.fp8), x.new_empty((*x.shape[:-1], w2.shape[0]))
    forms = products.input_forms(x, options.keeps_input, tuple(ready))
    terms = products.forward_terms(forms, [LinearLayer(w1, b1), *([] if w_up is None else [LinearLayer(w_up, b_up)])])
    epilogue = _epilogue("activate" if w_up is None else "gate", (), seed, options)
    (hidden,), sums = products.forms_from(terms, epilogue, [Fp8Layouts.of_input(forward=True)], x, options.keeps_sums)
    left: Any = hidden.straight
    if not options.closes_later:
        _close(y, left[0], left[1], residual, w2, b2, options)
        left = None, None
    return y, *left, *sums, *[None] * (2 - len(sums)), *products.input_extras(forms)


def _close(y: Tensor, hidden: Tensor, scales: Tensor | None, residual: Tensor | None, *rest: Any) -> Tensors:
    """Fills y."""
    w2, b2, options = rest
    terms = LayerGemms(options.engine, options.fp8).forward_terms(Forms(Operand(hidden, scales)), [LinearLayer(w2, b2)])
    run_gemm(options.engine, terms, closing_epilogue(y, residual))
    return ()


close = planned(_close)


def mlp_backward(dy: Tensor, *rest: Any) -> Tensors:
    w1, b1, w_up, w2, seed, z, up, *kept, needs, options = rest
    products, needs_x, last = LayerGemms(options.engine, options.fp8), needs[0], [LinearLayer(w2, None, *needs[6:8])]
    layers = [LinearLayer(w1, b1, *needs[2:4]), *([] if w_up is None else [LinearLayer(w_up, None, *needs[4:6])])]
    wants = [Fp8Layouts.of_gradient(needs_x, layer.needs_weight, layer.needs_bias) for layer in layers]
    hidden_wants, goes_on = [Fp8Layouts.of_input(backward=True)] * needs[6], any(map(any, wants))
    if _stays_on_chip(w1, w_up, w2, options) and (goes_on or hidden_wants):
        dx, dz, hidden = narrow_backward(
            dy, kept[0], w1, b1, w2, options.activation, (needs_x, any(needs[2:4]), needs[6])
        )
        of_first = (None, None) if dz is None else products.gradients_of(layers[0], dz, kept[0])
        return dx, None, *of_first, None, None, *products.gradients_of(last[0], dy, hidden)
    if z is None and (goes_on or hidden_wants):
        z = empty_matrix(dy, dy.shape[:-1].numel(), w1.shape[0])
        terms = products.forward_terms(products.input_forms(kept[0], False), layers)
        run_gemm(options.engine, terms, Epilogue("plain", [z]))
    sums = [z] if up is None else [z, up]

    upstream = [products.forms(dy, Fp8Layouts.of_gradient(goes_on, *needs[6:8]))]
    if goes_on:
        epilogue = _epilogue("slope" if up is None else "gate_slope", sums, seed, options)
        grads, _ = products.forms_from(products.backward_terms(upstream, last), epilogue, wants + hidden_wants, dy)
    else:
        epilogue = _epilogue("activate" if up is None else "gate", (), seed, options)
        grads = products.forms_after(sums, epilogue, hidden_wants) if hidden_wants else []
    of_last = products.parameter_gradients(upstream, last, grads.pop().turned if hidden_wants else None)
    if not goes_on:
        return *[None] * 6, *of_last
    dx = products.input_gradient(grads, layers, dy.shape[:-1]) if needs_x else None
    of_first = products.parameter_gradients(grads, layers, products.saved_input(*kept))
    return dx, None, *of_first, *[None] * (4 - len(of_first)), *of_last


def _epilogue(kind: str, inputs: Any, seed: Tensor | None, options: LayerOptions) -> Epilogue:
    return Epilogue(kind, (), inputs, options.activation, options.dropout, seed)
