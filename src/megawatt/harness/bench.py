"""Times an op on each of its backends beside its peers, after checking what each one returns."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megawatt.harness.check import Standard, backends_of, learned, outputs_of, run_both_ways, upstream_for
from megawatt.harness.contenders import EVERYONE, Selection
from megawatt.harness.results import Row, Table
from megawatt.measure.limits import copy_of
from megawatt.measure.resources import joules_per_call, peak_gib
from megawatt.measure.roofline import Roofline
from megawatt.measure.timing import Run, time_side_by_side
from megawatt.ops.spec import Case, Inputs, Peer, Spec
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.backends import Unsupported, use_backend

Call = Callable[..., Any]

# Peers make their own roundings, so this only shows that one computes the same thing.
_PEER_TOLERANCE = 0.05


def bench_case(spec: Spec, case: Case, limits: Roofline, selection: Selection = EVERYONE) -> Iterator[Table]:
    torch.compiler.reset()
    if not (contenders := checked_contenders(spec, case, selection)):
        return
    directions = (False, True) if spec.time_forward_alone else (True,)
    for backward in directions if learned(case.inputs(case.timed_in, "meta")) else (False,):
        table = Table(spec.name, case.name, "forward + backward" if backward else "forward")
        cost = spec.cost(_inputs(case), backward)
        floor_ms = limits.floor_ms(*cost)
        # Each gets inputs of its own: some peers write into theirs.
        runs = {row.contender: as_run(call, _inputs(case), backward) for row, call in contenders if call is not None}
        table.rows = [Row(**vars(row)) for row, _ in contenders]
        if limits.compute_ms(cost.flops) < limits.memory_ms(cost.bytes) / 4:
            table.rows.append(Row("a copy of as many bytes", "yardstick"))
            runs[table.rows[-1].contender] = copy_of(cost.bytes)
        timings = time_side_by_side(runs)
        for row in table.rows:
            if (run := runs.get(row.contender)) is not None:
                row.ms, row.host_ms = timings[row.contender]
                row.share, row.gib, row.joules = floor_ms / row.ms, peak_gib(run), joules_per_call(run)
        del runs
        yield table


def checked_contenders(spec: Spec, case: Case, selection: Selection) -> list[tuple[Row, Call | None]]:
    """A row for each, and its call if it may be timed."""
    standard = Standard(spec, _inputs(case))
    with BackendLog() as by_default:
        spec.op(**_inputs(case))
    contenders = []
    for backend in backends_of(spec):
        if backend != "reference" and selection.selects("megawatt"):
            notes = [
                "default" if (spec.name, backend) in by_default.entries else "",
                spec.notes.get(backend, ""),
            ]
            row = Row(
                f"megawatt, {backend}", "vendor" if backend == "vendor" else "ours", note="; ".join(filter(None, notes))
            )
            try:
                contenders.append((row, _checked_backend(spec, backend, case, standard, row)))
            except Unsupported:
                continue
    for peer in (peer for peer in spec.peers if selection.selects(peer.name)):
        row = Row(peer.name, "peer" if peer.competes else "yardstick")
        call = _checked_peer(peer, case, standard, row)
        if call is not None or row.note:
            contenders.append((row, call))
    return contenders


def as_run(call: Call, inputs: Inputs, backward: bool) -> Run:
    if not backward:
        frozen = {name: value.detach() if isinstance(value, Tensor) else value for name, value in inputs.items()}
        return lambda: call(**frozen)
    if (first := call(**inputs)) is None:  # a yardstick that does its own backward's work
        return lambda: call(**inputs)
    leaves, upstream = list(learned(inputs).values()), upstream_for([x.detach() for x in outputs_of(first)])
    if upstream[0].ndim == 0:
        upstream[0].fill_(1)  # as loss.backward() sends; a peer skips a pass for it
    return lambda: torch.autograd.grad(outputs_of(call(**inputs)), leaves, upstream)


def why_missing(package: str) -> str | None:
    return None if importlib.util.find_spec(package) else f"not installed: pip install {package.replace('_', '-')}"


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"


def _inputs(case: Case) -> Inputs:
    return case.inputs(case.timed_in, "cuda")


def _checked_backend(spec: Spec, backend: str, case: Case, standard: Standard, row: Row) -> Call | None:
    def call(**inputs: Any) -> Any:
        with use_backend(backend, ops=spec.name):
            return spec.op(**inputs)

    failures = [error.name for error in standard.judge(run_both_ways(call, _inputs(case))) if not error.ok]
    if failures:
        row.wrong, row.note = True, f"WRONG, so not timed: {', '.join(failures)}"
    return None if failures else call


def _checked_peer(peer: Peer, case: Case, standard: Standard, row: Row) -> Call | None:
    if (missing := why_missing(peer.package)) is not None:
        row.note = missing
        return None
    try:
        inputs = _inputs(case)
        call = peer.build(inputs)
        if call is not None and peer.competes:
            found = run_both_ways(call, inputs)
            far = [name for name, exact in standard.exact.items() if not _roughly(found.get(name), exact)]
            if far:
                row.note = f"its result differs in {', '.join(far)}"
    except Exception as error:
        row.note = first_line(error)
        return None
    return call


def _roughly(found: Tensor | None, exact: Tensor | None) -> bool:
    return found is not None and exact is not None and bool((found - exact).norm() <= _PEER_TOLERANCE * exact.norm())
