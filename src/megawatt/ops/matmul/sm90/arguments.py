"""A launch of product.cu, with all that follows from the addresses and layouts of its tensors."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.ops.matmul.kernel.align import aligned, is_aligned, is_transposed
from megawatt.ops.matmul.product import MOST_TERMS, Epilogue, Term
from megawatt.ops.matmul.sm90.build import Variant, kernel_for
from megawatt.ops.matmul.sm90.plan import Plan, Size, plan_for
from megawatt.runtime.cuda import CudaKernel, TensorMap, TensorMaps
from megawatt.runtime.device import card_of
from megawatt.runtime.launch import ceil_div

# The parts of `Problem`, in problem.cuh, after its maps.
_TERM = struct.Struct("4P2q8i")
POINTERS = struct.Struct("6P2f")
_SCHEDULE = struct.Struct("6i")


class Launch(NamedTuple):
    kernel: CudaKernel
    plan: Plan
    maps: TensorMaps
    terms: bytes
    schedule: bytes
    copies: list[Tensor]  # of operands that TMA could not read as they were


def prepare(terms: Sequence[Term], epilogue: Epilogue) -> Launch:
    first, outputs, softmax, apart = terms[0], epilogue.outputs, epilogue.softmax, epilogue.is_apart
    paired, copies = epilogue.kind == "gate", []

    def readable(x: Tensor) -> Tensor:
        if (made := x.contiguous() if x.ndim == 1 else aligned(x)) is not x:
            copies.append(made)
        return made

    a_transposed, b_transposed = is_transposed(first.a), not (paired or is_transposed(first.b))
    # Each with its contiguous axis last.
    lefts = [readable(term.a.mT if a_transposed else term.a) for term in terms]
    rights = [readable(term.b if b_transposed else term.b.mT) for term in terms]
    inputs = list(map(readable, epilogue.inputs))
    biases = [None if term.bias is None else readable(term.bias) for term in terms]
    wide, depth = outputs[0].dtype == torch.float32, 128 // first.a.itemsize
    variant = Variant(
        operands=first.a.dtype,
        half=first.a.dtype if wide else outputs[0].dtype,
        a_transposed=a_transposed,
        b_transposed=b_transposed,
        biased=any(bias is not None for bias in biases),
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
    sizes = tuple(Size(batch, out.shape[-2], out.shape[-1], total) for out, total in zip(outputs, totals, strict=False))
    plan = plan_for(variant, sizes, card_of(first.a).processors)
    maps = TensorMaps(
        *_maps(lefts, (64, 64) if a_transposed else (depth, plan.tiles.tile_rows), MOST_TERMS),
        *_maps(rights, (64, 32) if b_transposed else (depth, plan.tiles.cols // 2), MOST_TERMS),
        *_maps(outputs, (16 if wide else 32, 16), 3),
        *_maps(inputs, (32, 16), 2),
    )
    packed = b""
    for index, term in enumerate(terms):
        out = outputs[index if apart else 0]
        packed += _TERM.pack(
            *map(address, (biases[index], term.a_scales, term.b_scales, out)), 2 * out.stride(0), 2 * out.stride(-2),
            *out.shape[-2:], steps[index], plan.counts[index if apart else 0], *map(_is_batched, (term.a, term.b)),
            *(0 if scales is None else scales.stride(0) for scales in (term.a_scales, term.b_scales)),
        )  # fmt: skip
    schedule = _SCHEDULE.pack(apart, totals[0], plan.whole_tiles, plan.splits, plan.units, plan.band)
    kernel = kernel_for(variant, plan.tiles)
    return Launch(kernel, plan, maps, packed.ljust(MOST_TERMS * _TERM.size, b"\0"), schedule, copies)


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _maps(tensors: Sequence[Tensor], box: tuple[int, int], count: int) -> list[TensorMap | None]:
    maps: list[TensorMap | None] = [None] * count
    for index, x in enumerate(tensors):
        if is_aligned(x):
            batch, stride_batch = (len(x), x.stride(0)) if _is_batched(x) else (1, x.stride(-2))
            sizes, strides = (x.shape[-1], x.shape[-2], batch), (x.stride(-2), stride_batch)
            maps[index] = TensorMap(x.data_ptr(), x.dtype, sizes, strides, (*box, 1))
    return maps


def _is_batched(x: Tensor) -> bool:
    return x.ndim == 3 and x.stride(0) > 0
