"""The portable Triton GEMM: one kernel for every layout, dtype and epilogue."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.configs import portable_splits, portable_tiles, streaming_plan
from megawatt.ops.matmul.gemm import Epilogue, GemmTerm, empty_matrix
from megawatt.ops.matmul.kernel.align import is_transposed
from megawatt.ops.matmul.kernel.epilogues import (
    OutputTileIndex,
    epilogue_args,
    exp_epilogue,
    matrix_args,
    run_epilogue,
    store_epilogue,
)
from megawatt.ops.matmul.kernel.main_loop import (
    OperandTileIndex,
    init_acc,
    main_loop,
    operand_args,
    prefetch_operand,
    rasterise,
)
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import dot_precision
from megawatt.runtime.launch import launch
from megawatt.tiles.pdl import pdl_options, pdl_wait


@triton.jit
def _select(fields, others, take_others):
    """Applies `tl.where` to each item of two tuples."""
    selected = ()
    for index in tl.static_range(len(fields)):
        selected += (tl.where(take_others, others[index], fields[index]),)  # type: ignore[assignment]
    return selected


@triton.jit(do_not_specialize=["batches"])
def gemm_kernel(
    first_ptr, only_if_ptr, all_a, all_b, all_k, biases, outputs, shapes, inputs, dropout, softmax, batches,
    KIND: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr, PREFETCH_LINES: tl.constexpr,
):  # fmt: skip
    """A program owns one [BLOCK_M, BLOCK_N] tile of one output, which stays in fp32 registers through the epilogue.

    `all_a`, `all_b` and `all_k` have an item for each term. The terms are summed, unless `shapes` has an (M, N) for
    each, which gives each term its own output. A gate keeps a second accumulator, which
    shares each tile of A.

    The grid's second axis is split-K. Its partial results are stored as [splits * batches, M, N], and
    `gemm_epilogue_kernel` reduces them. `first_ptr` only tells `launch` the device.

    With USE_PDL it starts while the previous kernel runs, and meanwhile prefetches the start of its B into L2.
    """
    if only_if_ptr is not None:
        if tl.load(only_if_ptr) == 0:
            return
    tile_id, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)

    # Find this program's term, if each has its own output.
    a, b, shape, out, own_k, bias = all_a[0], all_b[0], shapes[0], outputs[0], all_k[:1], biases[:1]
    m, n = shape
    for index in tl.static_range(1, len(shapes)):
        tile_count = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
        is_later = tile_id >= tile_count
        tile_id -= tl.where(is_later, tile_count, 0)
        a, b = _select(a, all_a[index], is_later), _select(b, all_b[index], is_later)
        out = _select(out, outputs[index], is_later)
        m, n = _select((m, n), shapes[index], is_later)
        own_k, bias = _select(own_k, all_k[index:], is_later), _select(bias, biases[index:], is_later)
    (k,) = own_k

    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    batch, tile_id = tile_id // (tiles_m * tiles_n), tile_id % (tiles_m * tiles_n)
    tile_m, tile_n = rasterise(tile_id, tiles_m, tiles_n)
    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    a_index, b_index = OperandTileIndex(batch, rows, m), OperandTileIndex(batch, cols, n)

    GATED: tl.constexpr = KIND == "gate"
    if USE_PDL and PREFETCH_LINES:
        prefetch_operand(b, b_index, k, split, splits, BLOCK_K, PREFETCH_LINES)
        if GATED:
            prefetch_operand(all_b[-1], b_index, k, split, splits, BLOCK_K, PREFETCH_LINES)
    pdl_wait(USE_PDL)
    accs = init_acc(bias, 0, cols, n, split == 0, BLOCK_M), init_acc(biases, 1, cols, n, split == 0, BLOCK_M)
    accs = main_loop(
        accs, a, b, all_b[-1] if GATED else (), k, a_index, b_index, split, splits,
        A_TRANSPOSED, B_TRANSPOSED, PRECISION, BLOCK_K,
    )  # fmt: skip
    for term in tl.static_range(1, 1 if GATED or len(shapes) > 1 else len(all_a)):
        accs = main_loop(
            accs, all_a[term], all_b[term], (), all_k[term], a_index, b_index, split, splits,
            A_TRANSPOSED, B_TRANSPOSED, PRECISION, BLOCK_K,
        )  # fmt: skip

    tile = OutputTileIndex(
        split * batches + batch, rows[:, None], cols[None, :], (rows < m)[:, None] & (cols < n)[None, :]
    )
    if KIND == "exp":
        acc, up_acc = accs
        accs = (exp_epilogue(acc, softmax, tile, tile_n, m, n, PRECISION is not None), up_acc)
    store_epilogue(accs, (out,) if len(shapes) > 1 else outputs, inputs, dropout, tile, KIND, ACTIVATION, ACCUMULATE)


def run(terms: Sequence[GemmTerm], epilogue: Epilogue) -> Tensor | None:
    first, outputs, softmax = terms[0], epilogue.outputs, epilogue.softmax
    shapes = [out.shape[-2:] for out in (outputs if epilogue.is_separate else outputs[:1])]
    plan, batches = streaming_plan(terms, epilogue), len(first.a) if first.a.ndim == 3 else 1
    tiles = portable_tiles(first, epilogue.kind) if plan is None else plan.tiles
    programs = batches * sum(ceil_div(m, tiles.rows) * ceil_div(n, tiles.cols) for m, n in shapes)
    if plan is None:
        splits = 1 if epilogue.kind in ("gate", "exp") else portable_splits(first, programs)
        pdl, prefetch_lines = {"USE_PDL": False}, 0
    else:
        splits, pdl = plan.splits, pdl_options(first.a)
        prefetch_lines = plan.prefetched_bytes // (128 * tiles.cols * (2 if epilogue.kind == "gate" else 1))
    if splits > 1 and epilogue.is_separate:
        for term, output in zip(terms, outputs, strict=True):
            run([term], epilogue._replace(outputs=[output]))
        return None
    (m, n), fused, partials, softmax_args = shapes[0], epilogue, None, tuple[Tensor | float, ...]()
    if splits > 1:
        workspace = empty_matrix(first.a, splits * batches * m, n, torch.float32)
        fused = Epilogue("plain", [workspace.unflatten(0, (splits * batches, -1))])
    if softmax is not None:
        partials = softmax.partials_for(ceil_div(n, tiles.cols))
        cap = [softmax.cap] if softmax.cap else []
        softmax_args = (softmax.labels, softmax.offsets, partials, softmax.scale, *cap)

    a_transposed, b_transposed = is_transposed(first.a), not is_transposed(first.b)
    all_a = tuple(operand_args(term.a.mT if a_transposed else term.a, term.a_scales) for term in terms)
    all_b = tuple(operand_args(term.b if b_transposed else term.b.mT, term.b_scales) for term in terms)
    tensors, constants = epilogue_args(fused)
    launch(
        gemm_kernel, (programs, splits),
        outputs[0], None if softmax is None else softmax.only_if, all_a, all_b,
        tuple(term.a.shape[-1] for term in terms), _biases(terms), matrix_args(fused.outputs),
        tuple(map(tuple, shapes)), *tensors, softmax_args, batches,
        **constants, ACCUMULATE=fused.accumulate, A_TRANSPOSED=a_transposed, B_TRANSPOSED=b_transposed,
        PRECISION=dot_precision(torch.float32 if first.b.dtype == torch.float32 else first.a.dtype),
        **tiles.constants(), **pdl, PREFETCH_LINES=prefetch_lines,
    )  # fmt: skip
    if splits > 1:
        split_results = workspace.unflatten(0, (splits, *outputs[0].shape[:-1]))
        run_epilogue([split_results[0]], epilogue, split_results, with_pdl=plan is not None)
    return partials


def _biases(terms: Sequence[GemmTerm]) -> tuple[Tensor, ...]:
    """Returns a bias for every term, with zeros for the missing ones, or nothing if no term has one."""
    given = next((term.bias for term in terms if term.bias is not None), None)
    if given is None:
        return ()
    return tuple(given.new_zeros(term.b.shape[-1]) if term.bias is None else term.bias.contiguous() for term in terms)
