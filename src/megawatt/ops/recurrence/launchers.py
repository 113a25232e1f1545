"""The launchers of the chunked recurrence. The engines differ in their scans and in the chunks' gradients."""

import importlib
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.recurrence.configs import splits_for
from megawatt.ops.recurrence.kernel.chunks import zero_spare_tokens
from megawatt.ops.recurrence.kernel.gates import gate_gradients
from megawatt.ops.recurrence.kernel.gradients import Scanned
from megawatt.ops.recurrence.kernel.pieces import join_pieces
from megawatt.ops.recurrence.kernel.prepare import Prepared, prepare
from megawatt.ops.recurrence.kernel.scan import Scan
from megawatt.ops.recurrence.options import Recurrence, RecurrenceOptions
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.runtime.observer import count_gemm_flops


def recurrence_forward(*arguments: Any) -> Tensors:
    """Returns the output, the final state, the prepared chunks and, if split, the pieces' maps and first states."""
    given, options = _addressable(Recurrence(*arguments[:-1])), arguments[-1]
    _count_flops(given, options, 1)
    run_scan, prepared, splits = _engine_of(options).run_scan, prepare(given, options), splits_for(given)
    out, final = given.v.new_empty(given.v.shape), _empty_states(given, 1) if options.return_state else None
    scan, maps = Scan(given.v, splits, reads_q=True, initial=given.initial_state, final=final, out=out), None
    if splits > 1:
        maps = _empty_states(given, splits, extra_cols=given.k.shape[3])
        run_scan(given, prepared, Scan(given.v, splits, final=maps))
        scan = scan._replace(initial=join_pieces(given, maps, maps, scan.initial, final, reverse=False), final=None)
    run_scan(given, prepared, scan)
    zero_spare_tokens(given.cu_seqlens, [out])
    return out, final, *prepared, maps, None if maps is None else scan.initial


def recurrence_backward(dout: Tensor | None, dfinal: Tensor | None, *rest: Any) -> Tensors:
    *tensors, maps, entries, all_needs, options = rest
    given, prepared = _addressable(Recurrence(*tensors[:9])), Prepared(*tensors[9:])
    _count_flops(given, options, 2)
    needs: Any = Recurrence(*all_needs)
    engine, v, splits = _engine_of(options), given.v, 1 if maps is None else len(maps) // given.state_shape[0]
    dout = v.new_zeros(v.shape) if dout is None else _rows_contiguous(dout)
    dv, dinitial = v.new_empty(v.shape), _empty_states(given, 1) if needs.initial_state else None
    states_shape = *prepared.gates.shape[:2], v.shape[3], given.k.shape[3]
    dstates = v.new_empty(states_shape) if needs.q or needs.k or needs.g or needs.beta or needs.skip else None
    scan = Scan(dout, splits, True, True, None if dfinal is None else dfinal.contiguous(), dinitial, dv, dstates)
    if maps is not None:
        sums = _empty_states(given, splits)
        engine.run_scan(given, prepared, Scan(dout, splits, reverse=True, reads_q=True, final=sums))
        scan = scan._replace(initial=join_pieces(given, maps, sums, scan.initial, dinitial, reverse=True), final=None)
    engine.run_scan(given, prepared, scan)

    dq = dk = dg = dbeta = dskip = None
    if dstates is not None:
        errors, states = v.new_empty(v.shape) if options.delta_rule else None, v.new_empty(states_shape)
        initial = given.initial_state if entries is None else entries
        engine.run_scan(given, prepared, Scan(v, splits, initial=initial, out=errors, states=states))
        scanned = Scanned(dout, dv if options.delta_rule else None, v if errors is None else errors, states, dstates)
        dq, dk, intra, partials, skips = engine.chunk_gradients(given, options, prepared, scanned, needs.skip)
        dg, dbeta = gate_gradients(given, prepared.table, prepared.gates, intra, partials, dfinal)
        dskip = None if skips is None else skips.sum(0)
    zero_spare_tokens(given.cu_seqlens, [x for x in (dv, dq, dk, dg, dbeta) if x is not None])
    if dq is not None and dk is not None and dq.shape != given.q.shape:
        dq, dk = (x.unflatten(2, (given.q.shape[2], -1)).sum(3) for x in (dq, dk))
    grads: Any = zip((dq, dk, dv, dg, dbeta, dskip, dinitial), given, needs, strict=False)
    return tuple(grad.to(like.dtype) if is_needed else None for grad, like, is_needed in grads)


def _engine_of(options: RecurrenceOptions) -> Any:
    """Returns the engine's package. Fake tensors have no TMA descriptors, and the engines' results are alike."""
    name = "sm90" if options.engine == "sm90" and not launches_skipped.value else "kernel"
    return importlib.import_module(f"megawatt.ops.recurrence.{name}")


def _count_flops(given: Recurrence, options: RecurrenceOptions, passes: int) -> None:
    """Counts the FLOPs of the recurrence token by token. The chunked form does somewhat more."""
    count_gemm_flops(passes * (6.0 if options.delta_rule else 4.0) * given.v.numel() * given.k.shape[3], given.v.dtype)


def _empty_states(given: Recurrence, splits: int, extra_cols: int = 0) -> Tensor:
    sequences, heads, key_width, value_width = given.state_shape
    return given.v.new_empty((sequences * splits, heads, key_width, value_width + extra_cols), dtype=torch.float32)


def _addressable(given: Recurrence) -> Recurrence:
    state, offsets = (None if x is None else x.contiguous() for x in (given.initial_state, given.cu_seqlens))
    q, k, v = map(_rows_contiguous, (given.q, given.k, given.v))
    return given._replace(q=q, k=k, v=v, initial_state=state, cu_seqlens=offsets)


def _rows_contiguous(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
