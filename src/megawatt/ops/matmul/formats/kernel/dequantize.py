"""The kernels that dequantise a weight. They are bound by writing it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.formats.kernel.decoding import block_of, from_e2m1, from_e4m3, load_scales
from megawatt.ops.matmul.formats.weight import QuantizedWeight, flat
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch

_VECTOR = tl.constexpr(8)  # elements in one store of 16 bytes
_VECTORS_PER_PROGRAM = 512


@triton.jit
def _look_up(table_ptr, words, AT: tl.constexpr, LOW_FIRST: tl.constexpr):
    """Returns element AT of each little-endian word. With no table it is e2m1."""
    if table_ptr is None:
        return from_e2m1(words >> (4 * AT))
    else:
        return tl.load(table_ptr + ((words >> (4 * (AT if LOW_FIRST else AT ^ 1))) & 15))


@triton.jit
def _look_up_pair(table_ptr, words, AT: tl.constexpr, LOW_FIRST: tl.constexpr):
    return tl.join(_look_up(table_ptr, words, AT, LOW_FIRST), _look_up(table_ptr, words, AT + 4, LOW_FIRST))


@triton.jit
def _blocks_of(elements, COLS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    elements = elements.to(tl.uint64)
    if BLOCK_ROWS == 1:
        return elements // BLOCK
    else:
        return block_of(elements // COLS, elements % COLS, COLS, BLOCK, BLOCK_ROWS)


# With its alignment known, a thread would load four words, and its stores would lie 64 bytes from its neighbour's.
@triton.jit(do_not_specialize_on_alignment=["values_ptr"])
def dequantize_4bit_kernel(
    values_ptr, scales_ptr, zero_points_ptr, table_ptr, codes_ptr, scale_table_ptr, offset_ptr, out_ptr, count,
    COLS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr, VECTORS: tl.constexpr, LOW_FIRST: tl.constexpr,
):  # fmt: skip
    """A program writes VECTORS vectors of 8 elements. A thread turns one 32-bit word into one vector.

    It decodes a nested scale for each vector. The tables and the scales come from L1, and nothing goes through shared
    memory.
    """
    start = tl.program_id(0).to(tl.int64) * VECTORS
    vectors = start + tl.arange(0, VECTORS)
    vector_mask = vectors * _VECTOR < count
    if values_ptr.dtype.element_ty == tl.int32:
        words = tl.load(values_ptr + vectors, vector_mask, 0)
    else:
        words = tl.zeros((VECTORS,), tl.int32)
        for at in tl.static_range(4):
            pairs = tl.load(values_ptr + vectors * 4 + at, vectors * _VECTOR + 2 * at < count, 0)
            words |= pairs.to(tl.int32) << (8 * at)
    blocks = _blocks_of(vectors * _VECTOR, COLS, BLOCK, BLOCK_ROWS)
    scales = load_scales(scales_ptr, codes_ptr, scale_table_ptr, offset_ptr, blocks, vector_mask)

    # Each join adds the innermost axis, so the last one holds the lowest bit of an element's index.
    even = tl.join(_look_up_pair(table_ptr, words, 0, LOW_FIRST), _look_up_pair(table_ptr, words, 2, LOW_FIRST))
    odd = tl.join(_look_up_pair(table_ptr, words, 1, LOW_FIRST), _look_up_pair(table_ptr, words, 3, LOW_FIRST))
    values = tl.reshape(tl.join(even, odd), (VECTORS, _VECTOR))  # [VECTORS, 8]
    if zero_points_ptr is not None:
        values -= tl.load(zero_points_ptr + blocks, vector_mask, 0).to(tl.float32)[:, None]
    elements = vectors[:, None] * _VECTOR + tl.arange(0, _VECTOR)[None, :]
    tl.store(out_ptr + elements, (values * scales[:, None]).to(out_ptr.dtype.element_ty), elements < count)


@triton.jit
def dequantize_8bit_kernel(
    values_ptr, scales_ptr, zero_points_ptr, out_ptr, count,
    COLS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr, VECTORS: tl.constexpr,
):  # fmt: skip
    """A program writes VECTORS vectors of 8 elements, from int8 or, if the values are unsigned, from e4m3."""
    firsts = (tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS))[:, None] * _VECTOR
    elements = firsts + tl.arange(0, _VECTOR)[None, :]  # [VECTORS, 8]
    values = tl.load(values_ptr + elements, elements < count, 0)
    if values_ptr.dtype.element_ty == tl.uint8:
        values = from_e4m3(values)
    else:
        values = values.to(tl.float32)
    if BLOCK % 8 == 0 and COLS % 8 == 0:
        owners = firsts
    else:
        owners = elements
    blocks = _blocks_of(owners, COLS, BLOCK, BLOCK_ROWS)
    if zero_points_ptr is not None:
        values -= tl.load(zero_points_ptr + blocks, owners < count, 0).to(tl.float32)
    values *= tl.load(scales_ptr + blocks, owners < count, 0).to(tl.float32)
    tl.store(out_ptr + elements, values.to(out_ptr.dtype.element_ty), elements < count)


def flattened(fields: Any) -> QuantizedWeight:
    """Returns the weight with flat tensors. Its values are int8 if they are that, and otherwise bytes."""
    weight = QuantizedWeight._make(flat(x) if isinstance(x, Tensor) else x for x in fields)
    is_int8 = weight.bits == 8 and weight.values.dtype == torch.int8
    return weight if is_int8 else weight._replace(values=weight.values.view(torch.uint8))


def dequantize(*fields: Any) -> tuple[Tensor]:
    """Takes the fields of a QuantizedWeight one by one, since a launch plan looks for tensors among its arguments."""
    weight = flattened(fields)
    form, values = weight.format, weight.values
    out, count = weight.scales.new_empty((form.rows, form.cols), dtype=form.dtype), form.rows * form.cols
    grid = (ceil_div(count, _VECTORS_PER_PROGRAM * _VECTOR.value),)
    cols = form.cols if form.block_rows > 1 else 0  # so that weights of all widths share a kernel
    constants = {"COLS": cols, "BLOCK": form.block, "BLOCK_ROWS": form.block_rows, "VECTORS": _VECTORS_PER_PROGRAM}
    if weight.bits == 8:
        launch(dequantize_8bit_kernel, grid, values, weight.scales, weight.zero_points, out, count, **constants)
        return (out,)
    if not (len(values) % 4 or values.storage_offset() % 4):
        values = values.view(torch.int32)
    # bitsandbytes rounds a nested scale before it adds the offset, and an FMA would not.
    constants |= {"LOW_FIRST": form.low_first, "enable_fp_fusion": False}
    launch(dequantize_4bit_kernel, grid, values, *weight[2:], out, count, **constants)
    return (out,)
