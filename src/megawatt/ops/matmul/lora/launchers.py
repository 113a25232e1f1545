"""The forward and backward of a linear layer with a LoRA adapter, whose second GEMM is a term of the layer's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megawatt.ops.matmul.dispatch import gemm_of, run_gemm
from megawatt.ops.matmul.gemm import Epilogue, GemmTerm
from megawatt.ops.matmul.layers import LayerGemms, LinearLayer
from megawatt.ops.matmul.lora.options import AdapterOptions
from megawatt.ops.matmul.operands import Fp8Layouts
from megawatt.runtime.autograd import Tensors
from megawatt.tiles.rows import as_rows


def _low_rank_gemm(a: Tensor, b: Tensor) -> Tensor:
    """Returns a @ b in the dtype of b, which may be wider. Only the Triton kernel takes that without a copy of a."""
    return gemm_of("triton", a, b)


def _gemm_with_adapter(
    options: AdapterOptions, terms: list[GemmTerm], inner: Tensor, factor: Tensor, out: Tensor
) -> None:
    """Writes the sum of `terms` and `inner @ factor` into `out`."""
    adapter = GemmTerm(inner.to(out.dtype), factor.to(out.dtype))
    if options.fp8:  # the terms of one launch have one dtype
        run_gemm(options.engine, [adapter], Epilogue("plain", [residual := torch.empty_like(out)]))
        run_gemm(options.engine, terms, Epilogue("activate", [out], [residual]))
    else:
        run_gemm(options.engine, [*terms, adapter], Epilogue("plain", [out]))


def adapted_linear_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dropped: Tensor | None,
    down: Tensor,
    up: Tensor,
    x_values: Tensor | None,
    x_scales: Tensor | None,
    options: AdapterOptions,
) -> Tensors:
    gemms, y = LayerGemms(options.engine, options.fp8), x.new_empty((*x.shape[:-1], weight.shape[0]))
    inner = _low_rank_gemm(as_rows(x if dropped is None else dropped), down.t()).mul_(options.scale)
    terms = gemms.forward_terms(gemms.input_layouts(x, False, (x_values, x_scales)), [LinearLayer(weight, bias)])
    _gemm_with_adapter(options, terms, inner, up.t(), as_rows(y))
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
    gemms, layers = LayerGemms(options.engine, options.fp8), [LinearLayer(weight, None, needs_weight, needs_bias)]
    shape, dy = (*dy.shape[:-1], weight.shape[1]), as_rows(dy)
    grads = [gemms.layouts(dy, Fp8Layouts.of_gradient(needs_x, needs_weight, needs_bias))]
    dinner = _low_rank_gemm(dy, up).mul_(options.scale)
    dx = ddropped = None
    if needs_x and dropped is None:
        dx = dy.new_empty(shape)
        _gemm_with_adapter(options, gemms.backward_terms(grads, layers), dinner, down, as_rows(dx))
    elif needs_x:
        dx = gemms.input_gradient(grads, layers, shape[:-1])
    if needs_dropped:
        ddropped = dy.new_empty(shape)
        run_gemm(
            options.engine, [GemmTerm(dinner.to(dy.dtype), down.to(dy.dtype))], Epilogue("plain", [as_rows(ddropped)])
        )
    return (
        dx,
        *gemms.parameter_gradients(grads, layers, gemms.saved_input(x if needs_weight else None, None, None)),
        ddropped,
        _low_rank_gemm(as_rows(x if dropped is None else dropped).t(), dinner).t() if needs_down else None,
        _low_rank_gemm(dy.t(), inner) if needs_up else None,
    )
