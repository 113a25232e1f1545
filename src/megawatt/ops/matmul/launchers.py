"""Both directions of matmul, linear and qkv."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megawatt.ops.matmul.dispatch import gemm_of, run_gemm
from megawatt.ops.matmul.gemm import Epilogue, empty_matrix
from megawatt.ops.matmul.layers import LayerGemms, LinearLayer, closing_epilogue
from megawatt.ops.matmul.operands import Fp8Layouts
from megawatt.ops.matmul.options import MatmulOptions
from megawatt.runtime.autograd import Tensors
from megawatt.tiles.rows import as_rows


def matmul_forward(a: Tensor, b: Tensor, options: MatmulOptions) -> Tensors:
    return (gemm_of(options.engine, a, b),)


def matmul_backward(dy: Tensor, a: Tensor, b: Tensor, needs: Sequence[bool], options: MatmulOptions) -> Tensors:
    da = gemm_of(options.engine, dy, b.mT) if needs[0] else None
    return da, gemm_of(options.engine, a.mT, dy) if needs[1] else None


def linear_forward(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensors:
    ready, options = rest[:2], rest[2]
    products = LayerGemms(options.engine, options.fp8)
    forms = products.input_forms(x, options.keeps_input, ready)
    y = x.new_empty((*x.shape[:-1], weight.shape[0]))
    z = empty_matrix(x, x.shape[:-1].numel(), weight.shape[0]) if options.keeps_sums else None
    epilogue = closing_epilogue(y, residual, options.activation, z)
    run_gemm(options.engine, products.forward_terms(forms, [LinearLayer(weight, bias)]), epilogue)
    return y, z, *products.input_extras(forms)


def linear_backward(dy: Tensor, weight: Tensor, z: Tensor | None, *rest: Any) -> Tensors:
    *kept, (needs_x, _, needs_weight, needs_bias, *_), options = rest
    products, layers = LayerGemms(options.engine, options.fp8), [LinearLayer(weight, None, needs_weight, needs_bias)]
    want = Fp8Layouts.of_gradient(needs_x, needs_weight, needs_bias)
    if z is None:
        grads = [products.forms(dy, want)]
    else:
        grads = products.forms_after([as_rows(dy)], Epilogue("slope", (), [as_rows(z)], options.activation), [want])
    dx = products.input_gradient(grads, layers, dy.shape[:-1]) if needs_x else None
    return dx, None, *products.parameter_gradients(grads, layers, products.saved_input(*kept))


def qkv_forward(x: Tensor, *rest: Any) -> Tensors:
    parameters, ready, options = rest[:6], rest[6:8], rest[8]
    products = LayerGemms(options.engine, options.fp8)
    layers = [LinearLayer(*pair) for pair in zip(parameters[::2], parameters[1::2], strict=True) if pair[0] is not None]
    forms = products.input_forms(x, options.keeps_input, ready)
    outputs = [x.new_empty((*x.shape[:-1], layer.weight.shape[0])) for layer in layers]
    run_gemm(options.engine, products.forward_terms(forms, layers), Epilogue("plain", list(map(as_rows, outputs))))
    return *outputs, *[None] * (3 - len(outputs)), *products.input_extras(forms)


def qkv_backward(*arguments: Any) -> Tensors:
    upstream, weights, (*kept, needs, options) = arguments[:3], arguments[3:6], arguments[6:]
    products, used = LayerGemms(options.engine, options.fp8), [at for at in range(3) if upstream[at] is not None]
    layers = [LinearLayer(weights[at], None, needs[1 + 2 * at], needs[2 + 2 * at]) for at in used]
    grads = [
        products.forms(upstream[at], Fp8Layouts.of_gradient(needs[0], layer.needs_weight, layer.needs_bias))
        for at, layer in zip(used, layers, strict=True)
    ]
    dx = products.input_gradient(grads, layers, upstream[used[0]].shape[:-1]) if needs[0] else None
    found = iter(products.parameter_gradients(grads, layers, products.saved_input(*kept)))
    return dx, *(next(found) if at in used else None for at in range(3) for _ in range(2))
