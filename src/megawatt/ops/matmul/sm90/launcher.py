"""A launch of gemm.cu."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.matmul.gemm import MAX_TERMS, Epilogue, GemmTerm
from megawatt.ops.matmul.kernel.align import aligned, is_aligned, is_transposed
from megawatt.ops.matmul.sm90.build import Variant, kernel_for
from megawatt.ops.matmul.sm90.plan import GemmShape, Plan, plan_for
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.cuda import Boxes, TensorMap
from megawatt.runtime.device import device_info

# `Problem`, in problem.cuh, after its maps.
_TERM_FIELDS = 15
_PROBLEM = struct.Struct("5P2q8i" * MAX_TERMS + "6P2f6i")


def run(terms: Sequence[GemmTerm], epilogue: Epilogue) -> Tensor | None:
    first, outputs, softmax, apart = terms[0], epilogue.outputs, epilogue.softmax, epilogue.is_apart
    paired = epilogue.kind == "gate"
    a_transposed, b_transposed = is_transposed(first.a), not (paired or is_transposed(first.b))
    # Each with its contiguous axis last.
    lefts = [aligned(term.a.mT if a_transposed else term.a) for term in terms]
    rights = [aligned(term.b if b_transposed else term.b.mT) for term in terms]
    inputs = list(map(aligned, epilogue.inputs))
    biases = [None if term.bias is None else term.bias.contiguous() for term in terms]
    wide, depth = outputs[0].dtype == torch.float32, 128 // first.a.itemsize
    variant = Variant(
        operands=first.a.dtype,
        half=first.a.dtype if wide else outputs[0].dtype,
        a_transposed=a_transposed,
        b_transposed=b_transposed,
        biased=any(bias is not None for bias in biases),
        row_sums=any(term.row_sums is not None for term in terms),
        epilogue=epilogue.kind,
        activation=epilogue.activation,
        inputs=len(inputs),
        outputs=1 if apart else len(outputs),
        wide=wide,
        loose=not all(map(is_aligned, outputs)),
        accumulate=epilogue.accumulate,
        dropout=epilogue.dropout > 0,
        capped=softmax is not None and softmax.cap is not None,
    )

    steps = [ceil_div(term.a.shape[-1], depth) for term in terms]
    totals, batch = steps if apart else [steps[0] if paired else sum(steps)], len(first.a) if first.a.ndim == 3 else 1
    sizes = tuple(
        GemmShape(batch, out.shape[-2], out.shape[-1], total) for out, total in zip(outputs, totals, strict=False)
    )
    plan = plan_for(variant, sizes, device_info(first.a).sm_count)
    tiles = plan.tiles
    maps = (
        *_maps(lefts, (64, 64) if a_transposed else (depth, tiles.tile_rows), MAX_TERMS),
        *_maps(rights, (64, 32) if b_transposed else (depth, tiles.cols // 2), MAX_TERMS),
        *_maps(outputs, (16 if wide else 32, 16), 3),
        *_maps(inputs, (32, 16), 2),
    )
    fields: list[Any] = []
    for index, term in enumerate(terms):
        out = outputs[index if apart else 0]
        fields += (
            biases[index], term.row_sums, term.a_scales, term.b_scales, out, 2 * out.stride(0), 2 * out.stride(-2),
            *out.shape[-2:], steps[index], plan.counts[index if apart else 0], *map(_is_batched, (term.a, term.b)),
            *(0 if scales is None else scales.stride(0) for scales in (term.a_scales, term.b_scales)),
        )  # fmt: skip
    fields += [0] * (MAX_TERMS * _TERM_FIELDS - len(fields))
    fields += _split_buffers(outputs[0], plan)
    sums = None
    if softmax is None:
        fields += None, epilogue.seed, None, None, epilogue.dropout, 0.0
    else:
        sums = softmax.partials_for(ceil_div(outputs[0].shape[1], tiles.cols))
        fields += softmax.only_if, softmax.labels, softmax.levels, sums, softmax.scale, softmax.cap or 0.0
    fields += apart, totals[0], plan.whole_tiles, plan.splits, plan.units, plan.band
    kernel_for(variant, tiles).run(plan.blocks, _PROBLEM, fields, maps)
    return sums


def _split_buffers(like: Tensor, plan: Plan) -> tuple[Tensor | None, Tensor | None]:
    """The partial sums of the split tiles, and each warp's count of arrivals."""
    tiles = plan.tiles
    if not (shares := (plan.units - plan.whole_tiles) * tiles.cluster):
        return None, None
    row_sums = 4 * 256  # four for each thread
    partials = like.new_empty(shares * (tiles.tile_rows * tiles.cols + row_sums), dtype=torch.float32)
    return partials, like.new_zeros(shares // plan.splits * 8, dtype=torch.int32)


def _maps(tensors: Sequence[Tensor], box: tuple[int, int], count: int) -> list[TensorMap]:
    maps: list[TensorMap] = [None] * count
    for index, x in enumerate(tensors):
        if is_aligned(x):
            batch, stride_batch = (len(x), x.stride(0)) if _is_batched(x) else (1, x.stride(-2))
            sizes, strides = (x.shape[-1], x.shape[-2], batch), (x.stride(-2), stride_batch)
            maps[index] = x, Boxes(x.dtype, sizes, strides, (*box, 1))
    return maps


def _is_batched(x: Tensor) -> bool:
    return x.ndim == 3 and x.stride(0) > 0
