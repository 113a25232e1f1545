"""The portable product: one main loop for every layout, dtype and epilogue."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.configs import portable_splits, portable_tiles
from megawatt.ops.matmul.gemm import FP8_BLOCK, Epilogue, GemmTerm, empty_matrix
from megawatt.ops.matmul.kernel.align import aligned, is_transposed
from megawatt.ops.matmul.kernel.epilogues import arguments, exponentiate, finish, finish_apart, matrices
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import dot_precision
from megawatt.runtime.launch import launch

_BAND = tl.constexpr(8)  # rows of tiles, which share their columns in L2
_FP8_BLOCK = tl.constexpr(FP8_BLOCK)


@triton.jit
def _load(operand, place, start, depth, TRANSPOSED: tl.constexpr, BLOCK_K: tl.constexpr, RAGGED: tl.constexpr):
    """[rows, BLOCK_K] of an aligned operand. Triton is told of that alignment by rounding.

    Rows are read up to the next 16 bytes, since what lies past the last reaches no output.
    """
    ptr, stride_batch, stride = operand[:3]
    batch, rows, count = place
    UNIT: tl.constexpr = 128 // ptr.dtype.element_ty.primitive_bitwidth
    ptr += tl.cast(batch, tl.int64) * stride_batch // UNIT * UNIT
    stride, lanes = tl.cast(stride, tl.int64) // UNIT * UNIT, tl.arange(0, BLOCK_K)[None, :]
    if TRANSPOSED:
        ptrs = ptr + start * stride + (lanes * stride + rows[:, None])
        mask = rows[:, None] < tl.cdiv(count, UNIT) * UNIT
    else:
        ptrs, mask = ptr + start + (rows[:, None] * stride + lanes), rows[:, None] < count
    return tl.load(ptrs, mask & (lanes < depth - start) if RAGGED else mask, 0.0)


@triton.jit
def _add_step(
    acc, a_tile, a, b, left, right, start, depth,
    B_TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    b_tile = _load(b, right, start, depth, B_TRANSPOSED, a_tile.shape[1], RAGGED).T
    if len(a) > 3:  # FP8
        a_scales = tl.load(a[3] + tl.cast(start // _FP8_BLOCK, tl.int64) * a[4] + left[1])
        b_scale = tl.load(b[3] + tl.cast(start // _FP8_BLOCK, tl.int64) * b[4] + tl.min(right[1]) // _FP8_BLOCK)
        return acc + tl.dot(a_tile, b_tile) * (a_scales * b_scale)[:, None]
    elif a_tile.dtype == tl.bfloat16 and b_tile.dtype == tl.float32:  # an adapter that is kept in fp32
        high = b_tile.to(tl.bfloat16)
        return tl.dot(a_tile, high, tl.dot(a_tile, (b_tile - high.to(tl.float32)).to(tl.bfloat16), acc))
    else:
        return tl.dot(a_tile.to(b_tile.dtype), b_tile, acc, input_precision=PRECISION)


@triton.jit
def _add_term(
    sums, a, b, paired, depth, left, right, split, splits,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One split's share of a term. The second of `sums` is that of `paired`, a gate's other b, if there is one."""
    acc, other = sums
    steps = depth // BLOCK_K
    share = tl.cdiv(steps, splits)
    for step in range(split * share, tl.minimum((split + 1) * share, steps)):
        a_tile = _load(a, left, step * BLOCK_K, depth, A_TRANSPOSED, BLOCK_K, False)
        acc = _add_step(acc, a_tile, a, b, left, right, step * BLOCK_K, depth, B_TRANSPOSED, PRECISION, False)
        if len(paired) > 0:
            other = _add_step(
                other, a_tile, a, paired, left, right, step * BLOCK_K, depth, B_TRANSPOSED, PRECISION, False
            )
    if (steps * BLOCK_K < depth) & (split == 0):
        a_last = _load(a, left, steps * BLOCK_K, depth, A_TRANSPOSED, BLOCK_K, True)
        acc = _add_step(acc, a_last, a, b, left, right, steps * BLOCK_K, depth, B_TRANSPOSED, PRECISION, True)
        if len(paired) > 0:
            other = _add_step(
                other, a_last, a, paired, left, right, steps * BLOCK_K, depth, B_TRANSPOSED, PRECISION, True
            )
    return acc, other


@triton.jit
def _pick(fields, others, take_others):
    picked = ()
    for index in tl.static_range(len(fields)):
        picked += (tl.where(take_others, others[index], fields[index]),)  # type: ignore[assignment]
    return picked


@triton.jit
def _start(biases, INDEX: tl.constexpr, cols, width, wanted, BLOCK_M: tl.constexpr):
    acc = tl.zeros([BLOCK_M, cols.shape[0]], tl.float32)
    if len(biases) > INDEX:
        acc += tl.load(biases[INDEX] + cols, (cols < width) & wanted, 0.0).to(tl.float32)[None, :]
    return acc


@triton.jit(do_not_specialize=["batches"])
def gemm_kernel(
    first_ptr, only_if_ptr, lefts, rights, depths, biases, outputs, sizes, inputs, dropout, softmax, batches,
    KIND: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of one output, or on the grid's second axis a split of its depth.

    With a size for each term, each has an output of its own. The splits of a batch lie one after another.
    """
    if only_if_ptr is not None:
        if tl.load(only_if_ptr) == 0:
            return
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    a, b, size, out, depth, bias = lefts[0], rights[0], sizes[0], outputs[0], depths[:1], biases[:1]
    for index in tl.static_range(1, len(sizes)):
        count = tl.cdiv(size[0], BLOCK_M) * tl.cdiv(size[1], BLOCK_N)
        later = tile >= count
        tile -= tl.where(later, count, 0)
        a, b, out = _pick(a, lefts[index], later), _pick(b, rights[index], later), _pick(out, outputs[index], later)
        size, depth, bias = (
            _pick(size, sizes[index], later),
            _pick(depth, depths[index:], later),
            _pick(bias, biases[index:], later),
        )

    down, across = tl.cdiv(size[0], BLOCK_M), tl.cdiv(size[1], BLOCK_N)
    batch, tile = tile // (down * across), tile % (down * across)
    opening, within = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
    height = tl.minimum(down - opening, _BAND)
    rows = (opening + within % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = within // height * BLOCK_N + tl.arange(0, BLOCK_N)
    left, right = (batch, rows, size[0]), (batch, cols, size[1])

    PAIRED: tl.constexpr = KIND == "gate"
    sums = _start(bias, 0, cols, size[1], split == 0, BLOCK_M), _start(biases, 1, cols, size[1], split == 0, BLOCK_M)
    sums = _add_term(
        sums, a, b, rights[-1] if PAIRED else (), depth[0], left, right, split, splits,
        A_TRANSPOSED, B_TRANSPOSED, PRECISION, BLOCK_K,
    )  # fmt: skip
    for term in tl.static_range(1, 1 if PAIRED or len(sizes) > 1 else len(lefts)):
        sums = _add_term(
            sums, lefts[term], rights[term], (), depths[term], left, right, split, splits,
            A_TRANSPOSED, B_TRANSPOSED, PRECISION, BLOCK_K,
        )  # fmt: skip

    place = (
        split * batches + batch,
        rows[:, None],
        cols[None, :],
        (rows < size[0])[:, None] & (cols < size[1])[None, :],
    )
    if KIND == "exponentiate":
        sums = (exponentiate(sums[0], softmax, place, within // height, size, PRECISION is not None), sums[1])
    finish(sums, (out,) if len(sizes) > 1 else outputs, inputs, dropout, place, KIND, ACTIVATION, ACCUMULATE)


def run(terms: Sequence[GemmTerm], epilogue: Epilogue) -> Tensor | None:
    first, outputs, softmax = terms[0], epilogue.outputs, epilogue.softmax
    shapes = [out.shape[-2:] for out in (outputs if epilogue.is_apart else outputs[:1])]
    tiles, batches = portable_tiles(first, epilogue.kind), len(first.a) if first.a.ndim == 3 else 1
    programs = batches * sum(ceil_div(rows, tiles.rows) * ceil_div(cols, tiles.cols) for rows, cols in shapes)
    splits = 1 if epilogue.kind in ("gate", "exponentiate") else portable_splits(first, programs)
    if splits > 1 and epilogue.is_apart:
        for term, output in zip(terms, outputs, strict=True):
            run([term], epilogue._replace(outputs=[output]))
        return None
    own, partials, extras = epilogue, None, tuple[Any, ...]()
    if splits > 1:
        stack = empty_matrix(first.a, splits * batches * shapes[0][0], shapes[0][1], torch.float32)
        own = Epilogue("plain", [stack.unflatten(0, (splits * batches, -1))])
    if softmax is not None:
        partials = softmax.partials_for(ceil_div(shapes[0][1], tiles.cols))
        extras = (softmax.labels, softmax.levels, partials, softmax.scale, *([softmax.cap] if softmax.cap else []))

    a_transposed, b_transposed = is_transposed(first.a), not is_transposed(first.b)
    lefts = tuple(_operand(term.a.mT if a_transposed else term.a, term.a_scales) for term in terms)
    rights = tuple(_operand(term.b if b_transposed else term.b.mT, term.b_scales) for term in terms)
    tensors, constants = arguments(own)
    launch(
        gemm_kernel, (programs, splits),
        outputs[0], None if softmax is None else softmax.only_if, lefts, rights,
        tuple(term.a.shape[-1] for term in terms), _biases(terms), matrices(own.outputs),
        tuple(map(tuple, shapes)), *tensors, extras, batches,
        **constants, ACCUMULATE=own.accumulate, A_TRANSPOSED=a_transposed, B_TRANSPOSED=b_transposed,
        PRECISION=dot_precision(torch.float32 if first.b.dtype == torch.float32 else first.a.dtype),
        **tiles.constants(),
    )  # fmt: skip
    if splits > 1:
        shares = stack.unflatten(0, (splits, *outputs[0].shape[:-1]))
        finish_apart([shares[0]], epilogue, shares)
    return partials


def _operand(x: Tensor, scales: Tensor | None) -> tuple[Any, ...]:
    return *matrices([aligned(x)])[0], *(() if scales is None else (scales, scales.stride(0)))


def _biases(terms: Sequence[GemmTerm]) -> tuple[Tensor, ...]:
    """One for each term, or none."""
    given = next((term.bias for term in terms if term.bias is not None), None)
    if given is None:
        return ()
    return tuple(given.new_zeros(term.b.shape[-1]) if term.bias is None else term.bias.contiguous() for term in terms)
