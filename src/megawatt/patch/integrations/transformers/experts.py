"""The pattern for a module of experts on the experts interface of transformers.

That interface fixes what such a module computes from its weights, its flags and its gate. So the patch traces the gate
alone, and adds the whole of the experts to the trace as one node.
"""

import functools
import inspect
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from megawatt.graph import monitor
from megawatt.graph.origin import is_library
from megawatt.graph.rules.experts import gate_between
from megawatt.graph.tracer import Tracer
from megawatt.ops.moe.op import experts
from megawatt.ops.moe.options import ExpertGate
from megawatt.ops.precision import matmul_dtype
from megawatt.patch.base import Findings, Patch, each_module, is_plain, require_class_forward
from megawatt.patch.fused import FusedPatch
from megawatt.runtime.private import no_torch_functions
from megawatt.runtime.refusal import Refusal

_INTERFACE = "transformers.integrations.moe"
_FLAGS = frozenset({"has_gate", "has_bias", "is_transposed", "is_concatenated"})
_EAGER = ("eager", None)
_IMPLEMENTATIONS = ("grouped_mm", "batched_mm", "auto", *_EAGER)
# What those call, in the interface's file and in torch.nn.functional.
_SKIPPED = ("_batched_linear", "_grouped_linear", "_grouped_mm", "grouped_mm", "linear")


class ExpertsPatch(FusedPatch):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "experts")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # PEFT makes a new class for each call, which no trace would outlive.
        if parametrize.is_parametrized(self.module):
            self.note_outcome("its weights are parametrised, as an adapter's are")
            return self.stock(*args, **kwargs)
        return super().forward(*args, **kwargs)

    def traced(self, tracer: Tracer, args: Any, kwargs: Any) -> Any:
        tracer.guard.add_code(_trace_experts.__code__, {})
        if (reason := monitor.depends_on(functools.partial(_why_not_the_interface, self.module))) is not None:
            raise Refusal(reason)
        given = inspect.signature(type(self.module).forward).bind(self.module, *args, **kwargs).args
        if len(given) != 4 or not all(isinstance(x, Tensor) and x.ndim == 2 for x in given[1:]):
            raise Refusal("it is not given tokens, their experts and their weights as three matrices")
        return _trace_experts(tracer, *given)


def find(root: nn.Module) -> Findings:
    def match(module: nn.Module) -> Patch | None:
        if not (vars(module).keys() >= _FLAGS and _INTERFACE in sys.modules):
            return None
        require_class_forward(module)
        if (reason := _why_not_the_interface(module)) is not None:
            raise Refusal(reason)
        return ExpertsPatch(module)

    return each_module(root, "experts", match)


def _trace_experts(tracer: Tracer, module: Any, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """The guard follows each attribute that this function names."""
    w1, w2 = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    b1 = b2 = None
    if module.has_bias:
        b1, b2 = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias, module.down_proj_bias
    if not all(is_plain(w) and w.dtype == w1.dtype and w.itemsize > 1 for w in (w1, w2, b1, b2) if w is not None):
        raise Refusal("its weights are quantised, sharded or of several dtypes")
    if w1.ndim != 3 or w1.shape[0] != module.num_experts:
        raise Refusal("it does not have a matrix for each of its experts")
    z = x.new_zeros(2, w1.shape[2 if module.is_transposed else 1])
    hidden = module._apply_gate(z) if module.has_gate else module.act_fn(z)
    with no_torch_functions():
        gate = gate_between(tracer.value_of(z), tracer.value_of(hidden))
    if gate is None:
        raise Refusal("its gate or its activation is none that `ops.moe` has")
    layers = w1, b1, w2, b2, bool(module.is_transposed)
    return tracer.leaf(_run, _like_output, x, indices, weights, *layers, gate, kind="experts")


def _run(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    is_transposed: bool,
    gate: ExpertGate,
) -> Tensor:
    w1, w2 = (w1.mT, w2.mT) if is_transposed else (w1, w2)
    return experts(x.to(matmul_dtype(w1)), indices, weights, w1, b1, w2, b2, gate).to(x.dtype)


def _like_output(x: Any, *_: Any) -> Tensor:
    return torch.zeros(x.shape, dtype=x.dtype, device=x.device)


def _why_not_the_interface(module: Any) -> str | None:
    """Returns why the module's forward may compute something other than what the interface says."""
    interface, forward = sys.modules[_INTERFACE], type(module).forward
    if not _dispatches_through(forward, interface.ALL_EXPERTS_FUNCTIONS):
        return "its forward is not that of transformers' experts interface"
    if any(vars(module).get(name) for name in _later_flags(interface.use_experts_implementation)):
        return "it does more than the two GEMMs and the gate of an expert"
    if (name := module.config._experts_implementation) not in _IMPLEMENTATIONS:
        return "another implementation of the experts was chosen"
    functions = vars(interface).get, vars(F).get
    if not all(is_library(x) for each in _SKIPPED for read in functions if (x := read(each)) is not None):
        return "a function that it calls has been rebound"
    if name not in _EAGER:
        return None if is_library(interface.ALL_EXPERTS_FUNCTIONS[name]) else "its implementation has been replaced"
    # The eager loop is the class's own, and need not call the gate.
    is_own = (
        is_library(forward.__wrapped__) and is_library(type(module)._apply_gate) and "_apply_gate" not in vars(module)
    )
    return None if is_own else "its eager loop or its gate is not a library's code"


def _dispatches_through(forward: Any, registry: Any) -> bool:
    is_wrapper = getattr(forward, "__globals__", {}).get("__name__") == _INTERFACE
    return is_wrapper and any(cell.cell_contents is registry for cell in forward.__closure__ or ())


@functools.cache
def _later_flags(decorator: Any) -> list[str]:
    """Returns the flags that a later release of transformers has added to the interface."""
    return [
        name
        for name in inspect.signature(decorator).parameters
        if name.startswith(("has_", "is_")) and name not in _FLAGS
    ]
