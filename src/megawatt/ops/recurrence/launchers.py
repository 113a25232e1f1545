"""The launchers of the chunked recurrence. Only the scans differ between the engines."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.recurrence.configs import splits_for
from megawatt.ops.recurrence.kernel.chunks import zero_spare_tokens
from megawatt.ops.recurrence.kernel.gates import gate_gradients
from megawatt.ops.recurrence.kernel.gradients import Scanned, inter_chunk_gradients, intra_chunk_gradients
from megawatt.ops.recurrence.kernel.pieces import join_pieces
from megawatt.ops.recurrence.kernel.prepare import Prepared, prepare
from megawatt.ops.recurrence.kernel.scan import Scan
from megawatt.ops.recurrence.options import Recurrence, RecurrenceOptions, recurrence_flops
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.runtime.observer import count_gemm_flops

_ENGINES = {"triton": "scan", "sm90": "sm90"}


def recurrence_forward(*arguments: Any) -> Tensors:
    """Returns the output, the final state, the prepared chunks and, if split, the pieces' maps and first states."""
    given, options = _addressable(Recurrence(*arguments[:-1])), arguments[-1]
    count_gemm_flops(lambda: recurrence_flops(given, options.delta_rule), given.v.dtype)
    prepared, splits = prepare(given, options), splits_for(given)
    out, final = given.v.new_empty(given.v.shape), _empty_states(given, 1) if options.return_state else None
    scan, maps = Scan(given.v, splits, reads_q=True, initial=given.initial_state, final=final, out=out), None
    if splits > 1:
        maps = _empty_states(given, splits, extra_cols=given.k.shape[3])
        _scan(options, given, prepared, Scan(given.v, splits, final=maps))
        scan = scan._replace(initial=join_pieces(given, maps, maps, scan.initial, final, reverse=False), final=None)
    _scan(options, given, prepared, scan)
    zero_spare_tokens(given.cu_seqlens, [out])
    return out, final, *prepared, maps, None if maps is None else scan.initial


def recurrence_backward(dout: Tensor | None, dfinal: Tensor | None, *rest: Any) -> Tensors:
    given, prepared = _addressable(Recurrence(*rest[:9])), Prepared(*rest[9:14])
    maps, entries, all_needs, options = rest[14:]
    count_gemm_flops(lambda: 2 * recurrence_flops(given, options.delta_rule), given.v.dtype)
    needs: Any = Recurrence(*all_needs)
    needs_chunks, v = needs.q or needs.k or needs.g or needs.beta or needs.skip, given.v
    dout, splits = (
        v.new_zeros(v.shape) if dout is None else _rows_contiguous(dout),
        1 if maps is None else len(maps) // given.state_shape[0],
    )
    states_shape = *prepared.gates.shape[:2], v.shape[3], given.k.shape[3]
    dv, dinitial = v.new_empty(v.shape), _empty_states(given, 1) if needs.initial_state else None
    dstates = v.new_empty(states_shape) if needs_chunks else None
    scan = Scan(dout, splits, True, True, None if dfinal is None else dfinal.contiguous(), dinitial, dv, dstates)
    if maps is not None:
        sums = _empty_states(given, splits)
        _scan(options, given, prepared, Scan(dout, splits, reverse=True, reads_q=True, final=sums))
        scan = scan._replace(initial=join_pieces(given, maps, sums, scan.initial, dinitial, reverse=True), final=None)
    _scan(options, given, prepared, scan)
    dq = dk = dg = dbeta = dskip = None
    if dstates is not None:
        errors, states = v.new_empty(v.shape) if options.delta_rule else None, v.new_empty(states_shape)
        initial = given.initial_state if entries is None else entries
        _scan(options, given, prepared, Scan(v, splits, initial=initial, out=errors, states=states))
        scanned = Scanned(dout, dv if options.delta_rule else None, v if errors is None else errors, states, dstates)
        intra = intra_chunk_gradients(given, options, prepared, scanned, needs.skip)
        (dq, dk), partials = inter_chunk_gradients(given, options, prepared, scanned, intra)
        dg, dbeta = gate_gradients(given, prepared.table, prepared.gates, intra.gates, partials)
        dskip = None if intra.skips is None else intra.skips.sum(0)
    zero_spare_tokens(given.cu_seqlens, [x for x in (dv, dq, dk, dg, dbeta) if x is not None])
    if dq is not None and dk is not None and dq.shape != given.q.shape:
        dq, dk = (x.unflatten(2, (given.q.shape[2], -1)).sum(3) for x in (dq, dk))
    grads: Sequence[Tensor | None] = dq, dk, dv, dg, dbeta, dskip, dinitial
    return tuple(x.to(like.dtype) if need else None for x, like, need in zip(grads, given, needs, strict=False))  # type: ignore[union-attr]


def _scan(options: RecurrenceOptions, given: Recurrence, prepared: Prepared, scan: Scan) -> None:
    if not launches_skipped.value:
        importlib.import_module(f"megawatt.ops.recurrence.kernel.{_ENGINES[options.engine]}").run_scan(
            given, prepared, scan
        )


def _empty_states(given: Recurrence, splits: int, extra_cols: int = 0) -> Tensor:
    sequences, heads, key_width, value_width = given.state_shape
    return given.v.new_empty((sequences * splits, heads, key_width, value_width + extra_cols), dtype=torch.float32)


def _addressable(given: Recurrence) -> Recurrence:
    state, offsets = (None if x is None else x.contiguous() for x in (given.initial_state, given.cu_seqlens))
    q, k, v = map(_rows_contiguous, (given.q, given.k, given.v))
    return given._replace(q=q, k=k, v=v, initial_state=state, cu_seqlens=offsets)


def _rows_contiguous(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
