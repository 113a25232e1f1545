"""The portable grouped GEMMs. The groups' sizes stay on the GPU, so a grid is sized for the worst case."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.configs import grouped_tiles
from megawatt.ops.matmul.gemm import Epilogue, GemmTerm, Rows
from megawatt.ops.matmul.kernel.align import aligned, is_transposed
from megawatt.ops.matmul.kernel.epilogues import (
    OutputTileIndex,
    compute_epilogue,
    matrix_args,
    store_epilogue,
    tile_ptrs,
)
from megawatt.ops.matmul.kernel.groups import group_bounds, largest_first
from megawatt.ops.matmul.kernel.main_loop import OperandTileIndex, init_acc, main_loop, operand_args, rasterise
from megawatt.runtime.arithmetic import ceil_div, next_power_of_two
from megawatt.runtime.device import dot_precision
from megawatt.runtime.launch import launch


@triton.jit
def _find_group(
    ends_ptr, groups, m, tile_id, tiles_n, ZEROES_REST: tl.constexpr, BLOCK_M: tl.constexpr, GROUPS: tl.constexpr
):
    """Returns a tile's group, that group's bounds, and the tile's index in it. A tile past the last gets no rows."""
    each = tl.arange(0, GROUPS)
    begins, ends = group_bounds(ends_ptr, 1, each, groups)
    if ZEROES_REST:
        begins, ends = tl.where(each == groups, tl.max(ends), begins), tl.where(each == groups, m, ends)
    tiles = tl.cdiv(ends - begins, BLOCK_M) * tiles_n
    is_before = tl.cumsum(tiles) <= tile_id
    group = tl.sum(is_before.to(tl.int32))
    begin, end = tl.sum(tl.where(each == group, begins, 0)), tl.sum(tl.where(each == group, ends, 0))
    return group, begin, end, tile_id - tl.sum(tl.where(is_before, tiles, 0))


@triton.jit(do_not_specialize=["m", "a_rows"])
def m_grouped_gemm_kernel(
    ends_ptr, index_ptr, a, b, b_up, biases, adapter_a, adapter_b, adapter_b_up, outputs, inputs, scored,
    stride_bias, groups, a_rows, m, n, k, rank,
    KIND: tl.constexpr, ACTIVATION: tl.constexpr, ZEROES_REST: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """A program owns one [BLOCK_M, BLOCK_N] tile of one group's rows, and runs the dense main loop on that group's B.

    As in ScatterMoE, the rows of A are gathered as they are loaded. With ZEROES_REST, the rows past the last group are
    one more, with no K steps. An adapter is a second term, whose A is not gathered. An absent operand is ().
    """
    tiles_n = tl.cdiv(n, BLOCK_N)
    group, begin, end, tile_id = _find_group(
        ends_ptr, groups, m, tl.program_id(0), tiles_n, ZEROES_REST, BLOCK_M, GROUPS
    )
    if begin == end:
        return
    tile_m, tile_n = rasterise(tile_id, tl.cdiv(end - begin, BLOCK_M), tiles_n)
    rows, cols = begin + tile_m * BLOCK_M + tl.arange(0, BLOCK_M), tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    own_rows = tl.minimum(rows, end - 1)
    sources = own_rows if index_ptr is None else tl.load(index_ptr + own_rows)
    a_index, b_index = OperandTileIndex(0, sources, a_rows), OperandTileIndex(group, cols, n)
    own_biases = ()
    for term in tl.static_range(len(biases)):
        own_biases += (biases[term] + tl.cast(group, tl.int64) * stride_bias,)  # type: ignore[assignment]
    accs = init_acc(own_biases, 0, cols, n, True, BLOCK_M), init_acc(own_biases, 1, cols, n, True, BLOCK_M)
    accs = main_loop(
        accs, a, b, b_up, tl.where(group < groups, k, 0) if ZEROES_REST else k,
        a_index, b_index, 0, 1, False, B_TRANSPOSED, PRECISION, BLOCK_K,
    )  # fmt: skip
    if len(adapter_a) > 0:
        accs = main_loop(
            accs, adapter_a, adapter_b, adapter_b_up, rank,
            OperandTileIndex(0, own_rows, m), b_index, 0, 1, False, False, PRECISION, min(BLOCK_K, 64),
        )  # fmt: skip

    tile = OutputTileIndex(0, rows[:, None], cols[None, :], (rows < end)[:, None] & (cols < n)[None, :])
    if KIND == "scored_gate_grad":
        scores_ptr, partials_ptr = scored
        dhidden, _ = accs
        results = compute_epilogue(accs, inputs, (), tile, "gate_grad", ACTIVATION, PRECISION is not None)
        _, _, hidden = results
        tl.store(partials_ptr + tl.cast(tile_n, tl.int64) * m + rows, tl.sum(dhidden * hidden, 1), rows < end)
        scores = tl.load(scores_ptr + rows, rows < end, 0.0)[:, None]
        for index in tl.static_range(len(outputs)):
            tl.store(tile_ptrs(outputs[index], tile), results[index] * scores, tile.mask)
    else:
        store_epilogue(accs, outputs, (), (), tile, KIND, ACTIVATION, False)


def run_m_grouped(
    terms: Sequence[GemmTerm],
    index: Tensor | None,
    adapter: GemmTerm | None,
    ends: Tensor,
    epilogue: Epilogue,
    zeroes_rest: bool,
) -> Tensor | None:
    first, (m, n), count = terms[0], epilogue.outputs[0].shape, len(ends)
    tiles = grouped_tiles(first.b, m // count, n, first.a.shape[1], epilogue.kind)
    tiles_n, b_transposed = ceil_div(n, tiles.cols), not is_transposed(first.b)
    partials = None if epilogue.scores is None else first.a.new_empty((tiles_n, m), dtype=torch.float32)
    all_b = [operand_args(term.b if b_transposed else term.b.mT, term.b_scales) for term in terms]
    factors = () if adapter is None else (adapter.a, *aligned(adapter.b.mT).split(n, 1))
    launch(
        m_grouped_gemm_kernel, ((m // tiles.rows + min(count + 1, m)) * tiles_n,),
        ends, index, operand_args(first.a, first.a_scales), *all_b, *[()] * (2 - len(all_b)),
        tuple(term.bias for term in terms if term.bias is not None),
        *(operand_args(x, None) for x in factors), *[()] * (3 - len(factors)),
        matrix_args(epilogue.outputs), matrix_args(epilogue.inputs),
        () if partials is None else (epilogue.scores, partials),
        0 if first.bias is None else first.bias.stride(0), count, len(first.a), m, n, first.a.shape[1],
        0 if adapter is None else adapter.a.shape[1],
        KIND=epilogue.kind, ACTIVATION=epilogue.activation, ZEROES_REST=zeroes_rest, B_TRANSPOSED=b_transposed,
        PRECISION=dot_precision(epilogue.outputs[0].dtype), GROUPS=next_power_of_two(count + 1), **tiles.constants(),
    )  # fmt: skip
    return partials


@triton.jit
def _load_rows(operand, index_ptr, rows, end, cols, width):
    """Loads [BLOCK_K, columns] of an aligned operand, up to the next 16 bytes. Rows from `end` on are zeros."""
    ptr, _, stride = operand
    VECTOR: tl.constexpr = 128 // ptr.dtype.element_ty.primitive_bitwidth
    sources = rows if index_ptr is None else tl.load(index_ptr + rows, rows < end, 0)
    offsets = sources[:, None] * (tl.cast(stride, tl.int64) // VECTOR * VECTOR) + cols[None, :]
    return tl.load(ptr + offsets, (rows < end)[:, None] & (cols < tl.cdiv(width, VECTOR) * VECTOR)[None, :], 0.0)


@triton.jit
def k_grouped_gemm_kernel(
    ends_ptr, order_ptr, a_index_ptr, b_index_ptr, a, b, out, groups, m, n,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program owns one [BLOCK_M, BLOCK_N] tile of one group's output, and sums over that group's rows of A and B.

    The largest groups come first, so that the last programs are short.
    """
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    group = tl.load(order_ptr + tl.program_id(0) // (tiles_m * tiles_n))
    begin, end = group_bounds(ends_ptr, 1, group, groups)
    tile_m, tile_n = rasterise(tl.program_id(0) % (tiles_m * tiles_n), tiles_m, tiles_n)
    rows, cols = tile_m * BLOCK_M + tl.arange(0, BLOCK_M), tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(begin, end, BLOCK_K):
        a_tile = _load_rows(a, a_index_ptr, first + tl.arange(0, BLOCK_K), end, rows, m)
        b_tile = _load_rows(b, b_index_ptr, first + tl.arange(0, BLOCK_K), end, cols, n)
        # [BLOCK_M, BLOCK_K] @ [BLOCK_K, BLOCK_N] -> [BLOCK_M, BLOCK_N]
        acc = tl.dot(a_tile.T, b_tile, acc, input_precision=PRECISION)
    tile = OutputTileIndex(group, rows[:, None], cols[None, :], (rows < m)[:, None] & (cols < n)[None, :])
    tl.store(tile_ptrs(out, tile), acc, tile.mask)


def run_k_grouped(a: Rows, b: Rows, ends: Tensor, out: Tensor) -> None:
    count, m, n = out.shape
    tiles = grouped_tiles(out, m, n, a.length // count, "plain")
    launch(
        k_grouped_gemm_kernel, (count * ceil_div(m, tiles.rows) * ceil_div(n, tiles.cols),),
        ends, largest_first(ends), a.sources, b.sources, operand_args(a.values, None), operand_args(b.values, None),
        *matrix_args([out]), count, m, n, PRECISION=dot_precision(out.dtype), **tiles.constants(),
    )  # fmt: skip
