"""The patch for a module of a diffusion model, whose trace goes around the calls that cannot be traced."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from megawatt.graph.guard import Guard
from megawatt.graph.runner import Runner
from megawatt.graph.shared_traces import Family, SharedTraces
from megawatt.graph.sharing import is_stateless
from megawatt.graph.traces import Traces
from megawatt.patch.base import why_a_part_must_be_called
from megawatt.patch.fused import MAX_KEYS, FusedPatch, FusedTrace, require_bare_parts
from megawatt.patch.integrations.diffusers import stand_ins
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.refusal import Refusal


class PartPatch(FusedPatch):
    calls_hooked_parts = True
    family: Family | None = None

    def new_traces(self) -> Traces:
        if self.family is None:
            return super().new_traces()
        return SharedTraces(self.module, MAX_KEYS, self.family, self.options, _for_others)

    def as_checkpoint(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            call = self.call_of(args, kwargs)
            guard, _, (traced, runner, *_) = self.entry_for((call.key, False, True), call)
        except Refusal:
            return None
        if self.traces is None or not runner.can_checkpoint:
            return None
        self.traces.count_hit()  # for the recomputation, which will not look the trace up
        BackendLog.note(set())
        return self.output_of(traced, call, runner.checkpointed(traced.held(guard), *call.inputs))

    def ready_to_trace(self, guard: Guard) -> contextlib.AbstractContextManager[Any]:
        found = stand_ins.for_attention(guard)
        if self.calls_hooked_parts and not torch.is_grad_enabled():
            why_called = functools.partial(why_a_part_must_be_called, why=stand_ins.why_no_stand_in)
            require_bare_parts(self.module, guard, why_called)
            found += stand_ins.for_hooked_parts(self.module)
        else:
            require_bare_parts(self.module, guard)
        self.fallbacks.update(each.reason for each in found if each.reason is not None)
        return stand_ins.installed(found)


def _for_others(made: FusedTrace) -> FusedTrace | None:
    if not is_stateless(program := made.trace.program):
        return None
    for node in (program := program.copy()).nodes:
        node.scope = ()  # whose patches would keep their module alive
    runner = Runner(program, with_graphs=False, forks=True)  # a graph would hold one module's weights
    return made._replace(trace=made.trace._replace(program=program, visited=()), runner=runner)
