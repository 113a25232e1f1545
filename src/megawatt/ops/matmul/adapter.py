"""Both directions of a linear layer with a low-rank adapter, whose outer product is one more term of the layer's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.matmul.dispatch import gemm_of, run_gemm
from megawatt.ops.matmul.gemm import Epilogue, GemmTerm
from megawatt.ops.matmul.layers import LayerGemms, LinearLayer
from megawatt.ops.matmul.operands import Fp8Layouts
from megawatt.ops.matmul.options import AdapterOptions
from megawatt.runtime.autograd import Tensors
from megawatt.tiles.rows import as_rows


def _thin(a: Tensor, b: Tensor) -> Tensor:
    """In the dtype of b, which may be wider than a's. Only the portable kernel takes that without a copy of a."""
    return gemm_of("triton", a, b)


def _add_up(options: AdapterOptions, terms: list[GemmTerm], thin: Tensor, wide: Tensor, out: Tensor) -> None:
    extra = GemmTerm(thin.to(out.dtype), wide.to(out.dtype))
    if options.fp8:  # the terms of one launch have one dtype
        run_gemm(options.engine, [extra], Epilogue("plain", [residual := torch.empty_like(out)]))
        run_gemm(options.engine, terms, Epilogue("activate", [out], [residual]))
    else:
        run_gemm(options.engine, [*terms, extra], Epilogue("plain", [out]))


def adapted_linear_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, dropped: Tensor | None, down: Tensor, up: Tensor, *rest: Any
) -> Tensors:
    ready, options = rest[:2], rest[2]
    products, y = LayerGemms(options.engine, options.fp8), x.new_empty((*x.shape[:-1], weight.shape[0]))
    inner = _thin(as_rows(x if dropped is None else dropped), down.t()).mul_(options.scale)
    terms = products.forward_terms(products.input_forms(x, False, ready), [LinearLayer(weight, bias)])
    _add_up(options, terms, inner, up.t(), as_rows(y))
    return y, inner


def adapted_linear_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    dropped: Tensor | None,
    down: Tensor,
    up: Tensor,
    inner: Tensor,
    needs: Sequence[bool],
    options: AdapterOptions,
) -> Tensors:
    needs_x, needs_weight, needs_bias, needs_dropped, needs_down, needs_up = needs[:6]
    products, layers = LayerGemms(options.engine, options.fp8), [LinearLayer(weight, None, needs_weight, needs_bias)]
    shape, dy = (*dy.shape[:-1], weight.shape[1]), as_rows(dy)
    grads = [products.forms(dy, Fp8Layouts.of_gradient(needs_x, needs_weight, needs_bias))]
    dinner = _thin(dy, up).mul_(options.scale)
    dx = ddropped = None
    if needs_x and dropped is None:
        dx = dy.new_empty(shape)
        _add_up(options, products.backward_terms(grads, layers), dinner, down, as_rows(dx))
    elif needs_x:
        dx = products.input_gradient(grads, layers, shape[:-1])
    if needs_dropped:
        ddropped = dy.new_empty(shape)
        run_gemm(
            options.engine, [GemmTerm(dinner.to(dy.dtype), down.to(dy.dtype))], Epilogue("plain", [as_rows(ddropped)])
        )
    return (
        dx,
        *products.parameter_gradients(grads, layers, products.saved_input(x if needs_weight else None, None, None)),
        ddropped,
        _thin(as_rows(x if dropped is None else dropped).t(), dinner).t() if needs_down else None,
        _thin(dy.t(), inner) if needs_up else None,
    )
