"""The forward and backward of layers with LoRA adapters. An adapter's second GEMM is a term of its layer's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.matmul.dispatch import run_gemm
from megawatt.ops.matmul.gemm import MAX_TERMS, Epilogue, GemmTerm, empty_matrix
from megawatt.ops.matmul.layers import LayerGemms, LinearLayer, output_epilogue
from megawatt.ops.matmul.lora.kernel.thin import FactorGrad, add_input_grad, empty_low_rank, fill_factor_grads, project
from megawatt.ops.matmul.lora.options import AdapterOptions
from megawatt.ops.matmul.operands import Fp8Layouts
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.replay.cache import planned
from megawatt.tiles.rows import as_rows


def adapted_linears_forward(x: Tensor, _: Tensor | None, seed: Tensor | None, *rest: Any) -> Tensors:
    """Runs the adapters' first GEMMs. The outputs are left for `fill_output`.

    After them come the operands of the second GEMMs in the dtype of x, and the low-rank tensor if it has a wider one.
    """
    *parameters, options = rest
    downs, ups = ([each for each in parameters[at::4] if each is not None] for at in (2, 3))
    rows, rank = as_rows(x), len(downs[0])
    narrow = None if options.dtype == x.dtype else empty_low_rank(rows, len(downs), rank, x.dtype)
    casts = [] if ups[0].dtype == x.dtype else [(up, empty_matrix(x, *up.shape)) for up in ups]
    inner = project([rows] * len(downs), downs, options, seed=seed, narrow=narrow, casts=casts)
    outputs = [x.new_empty((*x.shape[:-1], len(up))) for up in ups]
    low_ranks = (inner, None) if narrow is None else (narrow, inner)
    return *_padded(outputs), *_padded([target for _, target in casts]), *low_ranks


def _fill_output(
    y: Tensor,
    x: Tensor,
    x_values: Tensor | None,
    x_scales: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    inner: Tensor,
    up: Tensor,
    residual: Tensor | None,
    options: AdapterOptions,
) -> Tensors:
    """Writes x weightᵀ + bias + inner upᵀ + residual into y."""
    gemms, adapter = LayerGemms(options.engine, options.fp8), GemmTerm(inner[:, : up.shape[1]], up.t())
    terms = gemms.forward_terms(gemms.input_layouts(x, False, (x_values, x_scales)), [LinearLayer(weight, bias)])
    if options.fp8:  # the terms of one launch have one dtype
        run_gemm(options.engine, [adapter], output_epilogue(change := torch.empty_like(y), residual))
        run_gemm(options.engine, terms, Epilogue("activate", [as_rows(y)], [as_rows(change)]))
    else:
        run_gemm(options.engine, [*terms, adapter], output_epilogue(y, residual))
    return ()


fill_output = planned(_fill_output)


def adapted_linears_backward(*arguments: Any) -> Tensors:
    given, (x, seed, inner, *kept, needs, options) = arguments[:MAX_TERMS], arguments[MAX_TERMS:]
    weights, downs, ups = ([each for each in kept[at::3] if each is not None] for at in range(3))
    rows, gemms = as_rows(x), LayerGemms(options.engine, options.fp8)
    dys = [x.new_zeros(len(rows), len(up)) if dy is None else as_rows(dy) for dy, up in zip(given, ups, strict=False)]
    needs_x, needs_by_layer = needs[0], [needs[3 + 4 * at :][:4] for at in range(len(ups))]
    layers = [LinearLayer(weight, None, *wanted[:2]) for weight, wanted in zip(weights, needs_by_layer, strict=True)]
    grads = [
        gemms.layouts(dy, Fp8Layouts.of_gradient(needs_x, layer.needs_weight, layer.needs_bias))
        for dy, layer in zip(dys, layers, strict=True)
    ]
    dinner, jobs, factor_grads = project(dys, ups, options, transposed=True), [], []
    for at, (*_, needs_down, needs_up) in enumerate(needs_by_layer):
        ddown, dup = (
            like.new_empty(like.shape) if wanted else None
            for like, wanted in ((downs[at], needs_down), (ups[at], needs_up))
        )
        factor_grads.append((ddown, dup))
        if ddown is not None:
            jobs.append(FactorGrad(ddown, dinner[at], rows, options.dropout, options.first_mask + at))
        if dup is not None:
            jobs.append(FactorGrad(dup.t(), inner[at], dys[at]))
    if jobs:
        fill_factor_grads(jobs, seed)
    dx = gemms.input_gradient(grads, layers, x.shape[:-1]) if needs_x else None
    if dx is not None:
        add_input_grad(as_rows(dx), dinner, downs, seed, options)
    saved = gemms.saved_input(x if any(layer.needs_weight for layer in layers) else None, None, None)
    base_grads = gemms.parameter_gradients(grads, layers, saved)
    by_layer = [(*base_grads[2 * at :][:2], *pair) for at, pair in enumerate(factor_grads)]
    return dx, None, None, *(grad for layer in by_layer for grad in layer)


def _padded(tensors: Sequence[Tensor]) -> Tensors:
    return *tensors, *[None] * (MAX_TERMS - len(tensors))
