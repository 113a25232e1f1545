"""The gradients of q, k and the gates on Hopper, in one kernel that reads each of its inputs once."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma

from megawatt.ops.recurrence.configs import heads_per_program
from megawatt.ops.recurrence.kernel.chunks import CHUNK, by_token, load_chunk
from megawatt.ops.recurrence.kernel.gates import (
    BETA,
    DBETA,
    DG,
    FROM_START,
    HIGH,
    INTRA_ROWS,
    PARTIAL_ROWS,
    RESET,
    TO_END,
    WHOLE,
)
from megawatt.ops.recurrence.kernel.gradients import ChunkGradients, Scanned, empty_gradients
from megawatt.ops.recurrence.kernel.prepare import K_NORM, KEY, Q_NORM, QUERY, WRITE, Prepared
from megawatt.ops.recurrence.options import Recurrence, RecurrenceOptions
from megawatt.ops.recurrence.sm90.buffers import (
    BLOCK_V,
    TILE,
    Buffered,
    buffered,
    by_col,
    by_row,
    fetch_tokens,
    tile_of,
    to_operand,
    tokens_descriptor,
    vectors_descriptor,
)
from megawatt.runtime.device import device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.hopper.pipeline import (
    UNSWIZZLED,
    barrier,
    make_pipeline,
    mark_empty,
    mark_ready,
    stage,
    wait_empty,
    wait_ready,
)
from megawatt.tiles.hopper.tma import as_matrix, make_descriptor, tma_load
from megawatt.tiles.hopper.wgmma import accumulator

_STAGES = gl.constexpr(3)
_BY_ROW, _BY_COL = (gl.constexpr(gl.SliceLayout(axis, TILE.value)) for axis in (1, 0))
_COUNTS = [f"{name}_per_batch" for name in ("q", "k", "dout", "dv", "errors")] + ["units", "heads", "group"]


class UnitInputs(NamedTuple):
    q: Buffered
    k: Buffered
    norms: Buffered


class StepInputs(NamedTuple):
    dout: Buffered
    dv: Buffered
    errors: Buffered
    states: Buffered
    dstates: Buffered
    factors: Buffered
    gates: Buffered


class GradientWork(NamedTuple):
    """The kernel's work, in units of one chunk of HEADS value heads that share a key head.

    A step takes BLOCK_V columns of one of those heads.
    """

    table_ptr: Any
    units: gl.tensor
    heads: gl.tensor
    group: gl.tensor
    scale: gl.tensor


class GradientOutputs(NamedTuple):
    q: Any  # from `by_token`
    k: Any
    intra_ptr: Any
    partials_ptr: Any


@gluon.jit
def _fetch_step(pipe, iteration, chunk, index, head, col):
    each, ready = pipe.buffers, stage(pipe.ready, iteration)
    TOKENS: gl.constexpr = each.dout.desc.block_type.nbytes * (3 if len(each.dv) > 0 else 2)
    wait_empty(pipe, iteration)
    mbarrier.expect(ready, TOKENS + 2 * (each.states.desc.block_type.nbytes + each.gates.desc.block_type.nbytes))
    fetch_tokens(each.dout, iteration, ready, chunk, head, col)
    fetch_tokens(each.dv, iteration, ready, chunk, head, col)
    fetch_tokens(each.errors, iteration, ready, chunk, head, col)
    tma_load(each.states.desc, [index, col, 0], ready, stage(each.states.smem, iteration))
    tma_load(each.dstates.desc, [index, col, 0], ready, stage(each.dstates.smem, iteration))
    tma_load(each.factors.desc, [index, 0], ready, stage(each.factors.smem, iteration))
    tma_load(each.gates.desc, [index, 0], ready, stage(each.gates.smem, iteration))


@gluon.jit
def _fetch_unit(pipe, iteration, chunk, unit, key_head):
    own, ready = pipe.buffers, pipe.ready.index(0)
    wait_empty(pipe, iteration)
    mbarrier.expect(ready, 2 * own.q.desc.block_type.nbytes + own.norms.desc.block_type.nbytes)
    fetch_tokens(own.q, 0, ready, chunk, key_head, 0)
    fetch_tokens(own.k, 0, ready, chunk, key_head, 0)
    tma_load(own.norms.desc, [unit, 0], ready, own.norms.smem.index(0))


@gluon.jit
def _producer(work, unit_pipe, step_pipe, HEADS: gl.constexpr, V_BLOCKS: gl.constexpr):
    unit_iter, step_iter, parts = 0, 0, work.heads // HEADS
    for unit in range(gl.program_id(0), work.units, gl.num_programs(0)):
        chunk, first_head = load_chunk(work.table_ptr, unit // parts), unit % parts * HEADS
        if chunk.start < chunk.end:
            for step in range(HEADS * V_BLOCKS):
                own, col = step // V_BLOCKS, step % V_BLOCKS * BLOCK_V
                _fetch_step(step_pipe, step_iter, chunk, unit * HEADS + own, first_head + own, col)
                step_iter += 1
                if step == min(HEADS * V_BLOCKS, _STAGES) - 1:  # the last unit frees its stages before its q and k
                    _fetch_unit(unit_pipe, unit_iter, chunk, unit, first_head // work.group)
            unit_iter += 1


@gluon.jit
def _settled(x):
    """Returns x, which the compiler must have computed by here, and cannot hoist from a loop. Either would spill."""
    return gl.inline_asm_elementwise("", "=r,0", [x], x.dtype, False, 1)


@gluon.jit
def _fixed(buffers, INDEX: gl.constexpr = 0):
    """Returns a buffer whose address, and so each of its wgmma descriptors, is computed where it is used."""
    return as_matrix(buffers.index(_settled(gl.to_tensor(INDEX))))


@gluon.jit
def _half(tile, WG: gl.constexpr):
    return tile.slice(64 * WG, 64, dim=1)


@gluon.jit
def _matmul(a, b):
    """Returns [64, K] @ [K, 64] -> [64, 64]."""
    return warpgroup_mma(a, b, accumulator(64), use_acc=False)


@gluon.jit
def _row_dots(tile, other_smem):
    return gl.sum(tile * other_smem.load(TILE).to(gl.float32), 1)


@gluon.jit
def _add_rows(total, product, factors):
    return _settled(total + product * factors[:, None])


@gluon.jit
def _lags():
    """Returns by how many tokens each column's reader follows each row's writer."""
    return gl.arange(0, CHUNK, _BY_COL)[None, :] - _settled(gl.arange(0, CHUNK, _BY_ROW))[:, None]


@gluon.jit
def _decays(gates, iteration, MIN_LAG: gl.constexpr):
    exponents = by_col(gates, iteration, HIGH) - by_row(gates, iteration, HIGH)[:, None]
    is_after_reset = gl.arange(0, CHUNK, _BY_ROW).to(gl.float32)[:, None] >= by_col(gates, iteration, RESET)
    return gl.where((_lags() >= MIN_LAG) & is_after_reset, gl.exp2(exponents), 0.0)


@gluon.jit
def _store_vector(ptr, index, ROWS: gl.constexpr, ROW: gl.constexpr, vector):
    gl.store(ptr + (index.to(gl.int64) * ROWS + ROW) * CHUNK + gl.arange(0, CHUNK, vector.type.layout), vector)


@gluon.jit
def _store_half(out, chunk, head, tile, WG: gl.constexpr, K: gl.constexpr):
    ptr, stride_batch, stride_token, stride_head = out
    tokens, cols = chunk.start + gl.arange(0, CHUNK, _BY_ROW)[:, None], 64 * WG + gl.arange(0, 64, _BY_COL)[None, :]
    offsets = chunk.batch.to(gl.int64) * stride_batch + head * stride_head + tokens.to(gl.int64) * stride_token
    gl.store(ptr + offsets // 8 * 8 + cols, tile.to(ptr.dtype.element_ty), (tokens < chunk.end) & (cols < K))


@gluon.jit
def _finish_unit(own, exchange, iteration, dq, dk, WG: gl.constexpr, DELTA_RULE: gl.constexpr, NORMALIZE: gl.constexpr):
    """Adds what the gradients of both warpgroups' scores give to dq and dk, and takes those through the norms."""
    dscores_smem, dots_smem = exchange.buffers
    q, k, dqk = _half(_fixed(own.q.smem), WG), _half(_fixed(own.k.smem), WG), _fixed(dscores_smem)
    mark_ready(exchange, iteration)
    wait_ready(exchange, iteration)
    # Each wgmma is [CHUNK, CHUNK] @ [CHUNK, 64] -> [CHUNK, 64].
    dq, dk = warpgroup_mma(dqk.permute((1, 0)), k, dq), warpgroup_mma(dqk, q, dk)
    if DELTA_RULE:
        dkk = _fixed(dscores_smem, 1)
        dk = warpgroup_mma(dkk.permute((1, 0)), k, warpgroup_mma(dkk, k, dk))
    if NORMALIZE:
        dots_smem.index(WG).store(_row_dots(dq, q))
        dots_smem.index(2 + WG).store(_row_dots(dk, k))
    barrier()
    mark_empty(exchange, iteration)
    wait_empty(exchange, iteration + 1)  # the other warpgroup has read the scores' gradients, and stored its dots
    if NORMALIZE:
        q_norms, k_norms = by_row(own.norms, 0, Q_NORM), by_row(own.norms, 0, K_NORM)
        along = (dots_smem.index(0).load(_BY_ROW) + dots_smem.index(1).load(_BY_ROW)) * q_norms * q_norms
        dq -= q.load(TILE).to(gl.float32) * along[:, None]
        along = (dots_smem.index(2).load(_BY_ROW) + dots_smem.index(3).load(_BY_ROW)) * k_norms * k_norms
        dk -= k.load(TILE).to(gl.float32) * along[:, None]
        barrier()  # before q and k are released
    return dq, dk


@gluon.jit
def _consumer(
    work, pipelines, out, dskips_ptr,
    WG: gl.constexpr, HEADS: gl.constexpr, V_BLOCKS: gl.constexpr, K: gl.constexpr, NORMALIZE: gl.constexpr,
):  # fmt: skip
    unit_pipe, step_pipe, exchange = pipelines
    own, each, dscores_smem = unit_pipe.buffers, step_pipe.buffers, exchange.buffers[0]
    DTYPE: gl.constexpr = dscores_smem.dtype
    DELTA_RULE: gl.constexpr = len(each.dv) > 0
    HAS_READER: gl.constexpr = WG == 0 or DELTA_RULE
    unit_iter, step_iter, parts = 0, 0, work.heads // HEADS
    for unit in range(gl.program_id(0), work.units, gl.num_programs(0)):
        chunk = load_chunk(work.table_ptr, unit // parts)
        if chunk.start < chunk.end:
            if HAS_READER:  # a matmul with this matrix sums a row from each column on
                _fixed(dscores_smem, WG).store(gl.where(_lags() <= 0, 1.0, 0.0).to(DTYPE))
                fence_async_shared()
                barrier()
            wait_ready(unit_pipe, unit_iter)
            dq, dk, dscores = accumulator(64), accumulator(64), accumulator(64)

            for index in range(unit * HEADS, (unit + 1) * HEADS):
                from_start = gl.zeros([CHUNK], gl.float32, _BY_ROW)
                to_end, whole, dweights = from_start, from_start, accumulator(64)
                for block in range(V_BLOCKS):
                    q, k = _half(_fixed(own.q.smem), WG), _half(_fixed(own.k.smem), WG)
                    state = _half(tile_of(each.states, step_iter), WG)
                    dstate, errors = _half(tile_of(each.dstates, step_iter), WG), tile_of(each.errors, step_iter)
                    wait_ready(step_pipe, step_iter)
                    whole += _row_dots(state.load(TILE).to(gl.float32), dstate)
                    read = _matmul(tile_of(each.dout, step_iter), state)
                    factors = by_row(each.factors, step_iter, QUERY)
                    dq, from_start = _add_rows(dq, read, factors), from_start + _row_dots(read, q) * factors
                    if DELTA_RULE:
                        read = _matmul(tile_of(each.dv, step_iter), state)
                        factors = by_row(each.factors, step_iter, KEY)
                        dk, from_start = _add_rows(dk, read, factors), from_start + _row_dots(read, k) * factors
                    written, factors = _matmul(errors, dstate), by_row(each.factors, step_iter, WRITE)
                    dk, to_end = _add_rows(dk, written, factors), to_end + _row_dots(written, k)
                    if HAS_READER:
                        grads = tile_of(each.dv if WG else each.dout, step_iter).permute((1, 0))
                        dweights = warpgroup_mma(errors, grads, dweights)
                    if block < V_BLOCKS - 1:  # the last step's gates are still to be read
                        barrier()
                        mark_empty(step_pipe, step_iter)
                    step_iter += 1

                k_norms = by_row(own.norms, 0, K_NORM)
                _store_vector(out.partials_ptr, 2 * index + WG, PARTIAL_ROWS, FROM_START, from_start)
                _store_vector(out.partials_ptr, 2 * index + WG, PARTIAL_ROWS, TO_END, to_end * k_norms)
                _store_vector(out.partials_ptr, 2 * index + WG, PARTIAL_ROWS, WHOLE, whole)
                if HAS_READER:
                    if WG == 0 and dskips_ptr is not None:
                        gl.store(dskips_ptr + index, gl.sum(gl.sum(gl.where(_lags() == 0, dweights, 0.0), 1), 0))
                    dweights *= _decays(each.gates, step_iter - 1, WG) * by_col(own.norms, 0, K_NORM if WG else Q_NORM)
                    row_factors = k_norms * (-1.0 if WG else work.scale)
                    weighted = row_factors * by_row(each.gates, step_iter - 1, BETA)
                barrier()
                mark_empty(step_pipe, step_iter - 1)
                if HAS_READER:
                    dscores, part = _add_rows(dscores, dweights, weighted), index * (2 if DELTA_RULE else 1) + WG
                    # Keeping the scores for all the heads would spill.
                    readers = _fixed(own.k.smem if WG else own.q.smem).permute((1, 0))
                    terms = dweights * _matmul(_fixed(own.k.smem), readers)
                    _store_vector(out.intra_ptr, part, INTRA_ROWS, DBETA, gl.sum(terms, 1) * row_factors)
                    later = _matmul(to_operand(terms * weighted[:, None], DTYPE, CHUNK), _fixed(dscores_smem, WG))
                    _store_vector(out.intra_ptr, part, INTRA_ROWS, DG, gl.sum(gl.where(_lags() > 0, later, 0.0), 0))

            if HAS_READER:
                barrier()  # the last wgmma has read this buffer
                _fixed(dscores_smem, WG).store(dscores.to(DTYPE))
                fence_async_shared()
            dq, dk = _finish_unit(own, exchange, unit_iter, dq, dk, WG, DELTA_RULE, NORMALIZE)
            mark_empty(unit_pipe, unit_iter)
            _store_half(out.q, chunk, unit % parts, dq, WG, K)
            _store_half(out.k, chunk, unit % parts, dk, WG, K)
            unit_iter += 1


@gluon.jit(do_not_specialize=_COUNTS)
def chunk_gradients_sm90_kernel(
    table_ptr, intra_ptr, partials_ptr, dskips_ptr, dq, dk, q_desc, q_per_batch, k_desc, k_per_batch,
    dout_desc, dout_per_batch, dv_desc, dv_per_batch, errors_desc, errors_per_batch, states_desc, dstates_desc,
    norms_desc, factors_desc, gates_desc, scale, units, heads, group,
    HEADS: gl.constexpr, K: gl.constexpr, V: gl.constexpr, NORMALIZE: gl.constexpr,
):  # fmt: skip
    """Persistent and warp-specialised. One producer warp streams the states and the tokens' tiles by TMA.

    Each of two consumer warpgroups keeps half of the columns of dq and dk in registers. The first also sums the
    gradient of k qᵀ over the unit's heads, and under the delta rule the second that of k kᵀ. They exchange those
    through shared memory at the unit's end.
    """
    V_BLOCKS: gl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    own = UnitInputs(buffered(q_desc, q_per_batch, 1), buffered(k_desc, k_per_batch, 1), buffered(norms_desc, heads, 1))
    each = StepInputs(
        buffered(dout_desc, dout_per_batch, _STAGES),
        buffered(dv_desc, dv_per_batch, _STAGES),
        buffered(errors_desc, errors_per_batch, _STAGES),
        buffered(states_desc, heads, _STAGES),
        buffered(dstates_desc, heads, _STAGES),
        buffered(factors_desc, heads, _STAGES),
        buffered(gates_desc, heads, _STAGES),
    )
    exchanged = (
        gl.allocate_shared_memory(q_desc.dtype, [2, CHUNK, CHUNK], gl.NVMMASharedLayout(128, 16, 2)),
        gl.allocate_shared_memory(gl.float32, [4, CHUNK], UNSWIZZLED),
    )
    unit_pipe, step_pipe = make_pipeline(own, 1, 1, 2), make_pipeline(each, _STAGES, 1, 2)
    pipelines = unit_pipe, step_pipe, make_pipeline(exchanged, 1, 2, 2)
    work = GradientWork(table_ptr, units, heads, group, scale.to(gl.float32))
    out = GradientOutputs(dq, dk, intra_ptr, partials_ptr)
    gl.warp_specialize(
        [
            (_consumer, (work, pipelines, out, dskips_ptr, 0, HEADS, V_BLOCKS, K, NORMALIZE)),
            (_consumer, (work, pipelines, out, dskips_ptr, 1, HEADS, V_BLOCKS, K, NORMALIZE)),
            (_producer, (work, unit_pipe, step_pipe, HEADS, V_BLOCKS)),
        ],
        [4, 1],
        [240, 24],
    )


def chunk_gradients(
    given: Recurrence, options: RecurrenceOptions, prepared: Prepared, scanned: Scanned, needs_skip: bool
) -> ChunkGradients:
    grads = empty_gradients(given, prepared, 1 + options.delta_rule, 2, needs_skip)
    units, heads = len(prepared.norms), given.v.shape[2]
    launch(
        chunk_gradients_sm90_kernel, (min(units, device_info(given.v).sm_count),),
        prepared.table, grads.intra, grads.partials, grads.skips, by_token(grads.q), by_token(grads.k),
        *tokens_descriptor(given.q, 128), *tokens_descriptor(given.k, 128), *tokens_descriptor(scanned.dout, 64),
        *tokens_descriptor(scanned.dv, 64), *tokens_descriptor(scanned.errors, 64),
        *(make_descriptor(x.flatten(0, 1), 64, 128) for x in (scanned.states, scanned.dstates)),
        *map(vectors_descriptor, (prepared.norms, prepared.factors, prepared.gates)),
        options.scale, units, heads, heads // given.k.shape[2],
        HEADS=heads_per_program(given), K=given.k.shape[3], V=given.v.shape[3], NORMALIZE=options.normalize_qk,
        num_warps=4, maxnreg=168,
    )  # fmt: skip
    return grads
