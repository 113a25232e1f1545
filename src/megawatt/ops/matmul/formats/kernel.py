"""The kernels that dequantise a weight. They are bound by writing it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.formats.weight import NESTED_BLOCK, QuantizedWeight, flat
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch

_VECTOR = tl.constexpr(8)  # elements in one store of 16 bytes
_NESTED_BLOCK = tl.constexpr(NESTED_BLOCK)
_VECTORS_PER_PROGRAM = 512


@triton.jit
def _look_up(table_ptr, words, AT: tl.constexpr):
    """Returns element AT of each little-endian word. With no table it is e2m1, which is decoded by way of fp16."""
    if table_ptr is None:
        bits = words >> (4 * AT)
        return (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.uint16).to(tl.float16, bitcast=True).to(
            tl.float32
        ) * 16384
    else:
        return tl.load(table_ptr + ((words >> (4 * (AT ^ 1))) & 15))


@triton.jit
def _look_up_pair(table_ptr, words, AT: tl.constexpr):
    return tl.join(_look_up(table_ptr, words, AT), _look_up(table_ptr, words, AT + 4))


# With its alignment known, a thread would load four words, and its stores would lie 64 bytes from its neighbour's.
@triton.jit(do_not_specialize_on_alignment=["values_ptr"])
def dequantize_4bit_kernel(
    values_ptr, scales_ptr, table_ptr, codes_ptr, scale_table_ptr, offset_ptr, out_ptr, count,
    BLOCK: tl.constexpr, VECTORS: tl.constexpr,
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

    blocks = vectors.to(tl.uint64) // (BLOCK // _VECTOR)
    if table_ptr is None:
        exponents = tl.load(scales_ptr + blocks, vector_mask, 0).to(tl.int32)
        scales = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)  # the least is subnormal
    elif codes_ptr is None:
        scales = tl.load(scales_ptr + blocks, vector_mask, 0).to(tl.float32)
    else:
        codes = tl.load(codes_ptr + blocks, vector_mask, 0).to(tl.int32)
        outer = tl.load(scales_ptr + blocks // _NESTED_BLOCK, vector_mask, 0).to(tl.float32)
        scales = tl.load(scale_table_ptr + codes).to(tl.float32) * outer + tl.load(offset_ptr).to(tl.float32)

    # Each join adds the innermost axis, so the last one holds the lowest bit of an element's index.
    even = tl.join(_look_up_pair(table_ptr, words, 0), _look_up_pair(table_ptr, words, 2))
    odd = tl.join(_look_up_pair(table_ptr, words, 1), _look_up_pair(table_ptr, words, 3))
    values = tl.reshape(tl.join(even, odd), (VECTORS, _VECTOR))  # [VECTORS, 8]
    elements = vectors[:, None] * _VECTOR + tl.arange(0, _VECTOR)[None, :]
    tl.store(out_ptr + elements, (values * scales[:, None]).to(out_ptr.dtype.element_ty), elements < count)


@triton.jit
def _from_e4m3(bits):
    """Decodes e4m3 by way of fp16, which has the same layout with a wider exponent. sm_80 has no such conversion."""
    bits = bits.to(tl.uint16)
    halves = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), halves.to(tl.float32) * 256)


@triton.jit
def dequantize_8bit_kernel(
    values_ptr, scales_ptr, zero_points_ptr, out_ptr, count, BLOCK: tl.constexpr, VECTORS: tl.constexpr
):
    """A program writes VECTORS vectors of 8 elements, from int8 or, if the values are unsigned, from e4m3."""
    firsts = (tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS))[:, None] * _VECTOR
    elements = firsts + tl.arange(0, _VECTOR)[None, :]  # [VECTORS, 8]
    values = tl.load(values_ptr + elements, elements < count, 0)
    if values_ptr.dtype.element_ty == tl.uint8:
        values = _from_e4m3(values)
    else:
        values = values.to(tl.float32)
    if BLOCK // _VECTOR * _VECTOR == BLOCK:
        owners = firsts
    else:
        owners = elements
    blocks = owners.to(tl.uint64) // BLOCK
    if zero_points_ptr is not None:
        values -= tl.load(zero_points_ptr + blocks, owners < count, 0).to(tl.float32)
    values *= tl.load(scales_ptr + blocks, owners < count, 0).to(tl.float32)
    tl.store(out_ptr + elements, values.to(out_ptr.dtype.element_ty), elements < count)


def dequantize(*fields: Any) -> tuple[Tensor]:
    """Takes the fields of a QuantizedWeight one by one, since a launch plan looks for tensors among its arguments."""
    weight = QuantizedWeight._make(flat(x) if isinstance(x, Tensor) else x for x in fields)
    rows, cols, block, dtype, is_mxfp4, *_ = weight.format
    out, count, values = weight.scales.new_empty((rows, cols), dtype=dtype), rows * cols, weight.values
    grid = (ceil_div(count, _VECTORS_PER_PROGRAM * _VECTOR.value),)
    constants = {"BLOCK": block, "VECTORS": _VECTORS_PER_PROGRAM}
    if weight.table is None and not is_mxfp4:
        values = values if values.dtype == torch.int8 else values.view(torch.uint8)
        launch(dequantize_8bit_kernel, grid, values, weight.scales, weight.zero_points, out, count, **constants)
        return (out,)
    has_words = not (values.nbytes % 4 or values.storage_offset() * values.itemsize % 4)
    values = values.view(torch.int32 if has_words else torch.uint8)
    nested = weight.scale_codes, weight.scale_table, weight.scale_offset
    # bitsandbytes rounds a nested scale before it adds the offset, and an FMA would not.
    constants["enable_fp_fusion"] = False
    launch(dequantize_4bit_kernel, grid, values, weight.scales, weight.table, *nested, out, count, **constants)
    return (out,)
