"""Benchmarks an op on each of its backends against its peers, after checking what each one returns."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megawatt.harness.check import (
    ReferenceResults,
    backends_of,
    differentiable_inputs,
    grad_outputs_for,
    outputs_of,
    run_forward_backward,
)
from megawatt.harness.contenders import ALL_CONTENDERS, Selection
from megawatt.harness.results import Row, Table
from megawatt.measure.peak_rates import device_copy
from megawatt.measure.resources import joules_per_call, peak_gib
from megawatt.measure.roofline import Roofline
from megawatt.measure.timing import Run, time_side_by_side
from megawatt.ops.spec import Case, Inputs, Peer, Spec
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.backends import Unsupported, use_backend

Call = Callable[..., Any]

# Peers round differently, so this only checks that one computes the same thing.
_PEER_TOLERANCE = 0.05


def bench_case(spec: Spec, case: Case, roofline: Roofline, selection: Selection = ALL_CONTENDERS) -> Iterator[Table]:
    torch.compiler.reset()
    if not (contenders := checked_contenders(spec, case, selection)):
        return
    directions = (False, True) if spec.time_forward_alone else (True,)
    for backward in directions if differentiable_inputs(case.inputs(case.timed_in, "meta")) else (False,):
        table = Table(spec.name, case.name, "forward + backward" if backward else "forward")
        cost = spec.cost(_inputs(case), backward)
        floor_ms = roofline.floor_ms(*cost)
        # Each contender gets separate inputs, since some peers modify theirs in place.
        runs = {row.contender: as_run(call, _inputs(case), backward) for row, call in contenders if call is not None}
        table.rows = [Row(**vars(row)) for row, _ in contenders]
        _note_the_default(spec, _inputs(case), backward, table)
        if roofline.compute_ms(cost.flops) < roofline.memory_ms(cost.bytes) / 4:
            table.rows.append(Row("a copy of as many bytes", "yardstick"))
            runs[table.rows[-1].contender] = device_copy(cost.bytes)
        timings = time_side_by_side(runs)
        for row in table.rows:
            if (run := runs.get(row.contender)) is not None:
                row.ms, row.host_ms = timings[row.contender]
                row.share, row.gib, row.joules = floor_ms / row.ms, peak_gib(run), joules_per_call(run)
        del runs
        yield table


def checked_contenders(spec: Spec, case: Case, selection: Selection) -> list[tuple[Row, Call | None]]:
    """Returns a row for each contender, paired with its call, or with None if it must not be timed."""
    reference = ReferenceResults(spec, _inputs(case))
    contenders = []
    for backend in backends_of(spec):
        if backend != "reference" and selection.selects("megawatt"):
            row = Row(_row_name(backend), "vendor" if backend == "vendor" else "ours", note=spec.notes.get(backend, ""))
            try:
                contenders.append((row, _checked_backend(spec, backend, case, reference, row)))
            except Unsupported:
                continue
    for peer in (peer for peer in spec.peers if selection.selects(peer.name)):
        row = Row(peer.name, "peer" if peer.competes else "yardstick")
        call = _checked_peer(peer, case, reference, row)
        if call is not None or row.note:
            contenders.append((row, call))
    return contenders


def as_run(call: Call, inputs: Inputs, backward: bool) -> Run:
    if not backward:
        detached = _detached(inputs)
        return lambda: call(**detached)
    if (first := call(**inputs)) is None:  # a yardstick whose one call includes the backward's work
        return lambda: call(**inputs)
    leaves, grad_outputs = (
        list(differentiable_inputs(inputs).values()),
        grad_outputs_for([x.detach() for x in outputs_of(first)]),
    )
    if grad_outputs[0].ndim == 0:
        grad_outputs[0].fill_(1)  # as in loss.backward(); a peer skips its scaling pass for a gradient of 1
    return lambda: torch.autograd.grad(outputs_of(call(**inputs)), leaves, grad_outputs)


def why_missing(package: str) -> str | None:
    return None if importlib.util.find_spec(package) else f"not installed: pip install {package.replace('_', '-')}"


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"


def _inputs(case: Case) -> Inputs:
    return case.inputs(case.timed_in, "cuda")


def _detached(inputs: Inputs) -> Inputs:
    return {name: value.detach() if isinstance(value, Tensor) else value for name, value in inputs.items()}


def _row_name(backend: str) -> str:
    return f"megawatt, {backend}"


def _note_the_default(spec: Spec, inputs: Inputs, backward: bool, table: Table) -> None:
    """Notes which row a call takes when no backend is forced, which may depend on whether a backward follows."""
    with BackendLog() as log:
        spec.op(**(inputs if backward else _detached(inputs)))
    defaults = {_row_name(backend) for op, backend in log.entries if op == spec.name}
    for row in table.rows:
        if row.contender in defaults:
            row.prepend_note("default")


def _checked_backend(spec: Spec, backend: str, case: Case, reference: ReferenceResults, row: Row) -> Call | None:
    def call(**inputs: Any) -> Any:
        with use_backend(backend, ops=spec.name):
            return spec.op(**inputs)

    failures = [
        error.name for error in reference.check_accuracy(run_forward_backward(call, _inputs(case))) if not error.ok
    ]
    if failures:
        row.mark_wrong(", ".join(failures))
    return None if failures else call


def _checked_peer(peer: Peer, case: Case, reference: ReferenceResults, row: Row) -> Call | None:
    if (missing := why_missing(peer.package)) is not None:
        row.note = missing
        return None
    try:
        inputs = _inputs(case)
        call = peer.build(inputs)
        if call is not None and peer.competes:
            found = run_forward_backward(call, inputs)
            mismatched = [name for name, exact in reference.exact.items() if not _is_close(found.get(name), exact)]
            if mismatched:
                row.note = f"its result differs in {', '.join(mismatched)}"
    except Exception as error:
        row.note = first_line(error)
        return None
    return call


def _is_close(found: Tensor | None, exact: Tensor | None) -> bool:
    return found is not None and exact is not None and bool((found - exact).norm() <= _PEER_TOLERANCE * exact.norm())
