"""The pattern for a module of experts on the experts interface of transformers.

That interface fixes what such a module computes from its weights, its flags and its gate. So the patch traces the gate
alone, and adds the whole of the experts to the trace as one node.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from megawatt.graph.origin import is_library
from megawatt.graph.rules.experts import gate_between
from megawatt.graph.tracer import Tracer, zeros_like
from megawatt.ops.matmul.formats.op import may_read_packed
from megawatt.ops.matmul.formats.weight import QuantizedWeight
from megawatt.ops.moe.op import experts, packed_experts
from megawatt.ops.moe.options import ExpertGate, ExpertLayer
from megawatt.ops.precision import matmul_dtype
from megawatt.patch import floor
from megawatt.patch.base import Findings, Patch, each_module, is_plain, record_of, require_class_forward
from megawatt.patch.fused import FusedPatch
from megawatt.patch.integrations import hooks
from megawatt.patch.integrations.layers import is_parameter_wrapper
from megawatt.patch.integrations.quantized.mxfp4 import Mxfp4Weight, expanded, operand_of
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.private import no_torch_functions
from megawatt.runtime.refusal import Refusal

_INTERFACE = "transformers.integrations.moe"
_FLAGS = frozenset({"has_gate", "has_bias", "is_transposed", "is_concatenated"})
_EAGER = ("eager", None)
_IMPLEMENTATIONS = ("grouped_mm", "batched_mm", "auto", *_EAGER)
# What those call, in the interface's file and in torch.nn.functional.
_SKIPPED = ("_batched_linear", "_grouped_linear", "_grouped_mm", "grouped_mm", "linear")
# With fewer rows for each expert, quantising the weights costs more than FP8 saves. Measured on an H100.
_MIN_FP8_ROWS = 1024
# With up to so many rows for each expert, on average, widening its weight for each 64 beats dequantising it.
_MAX_PACKED_ROWS = 64

Factors = tuple[Tensor, Tensor]  # whose product is added to a weight, in that weight's own layout


class ExpertsPatch(FusedPatch):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "experts")
        self.is_packed = Mxfp4Weight in map(type, module.parameters())
        # Stock code copies all the weights in each call if they have adapters or are in MXFP4.
        self.has_floor = not (is_parameter_wrapper(module) or self.is_packed)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # PEFT makes a new class for each call, which no trace would outlive.
        if parametrize.is_parametrized(self.module):
            self._note_refusal("its weights are parametrised")
            return self.stock(*args, **kwargs)
        return super().forward(*args, **kwargs)

    def why_stock(self) -> set[str]:
        reason = (
            f"with under {_MIN_FP8_ROWS:,} rows for each expert on a GPU, its GEMMs are faster in 16 bits than in FP8"
        )
        return super().why_stock() | ({reason} if self.precision else set())

    def traced(self, tracer: Tracer, args: Any, kwargs: Any) -> Any:
        return self.trace_experts(tracer, {}, args, kwargs)

    def trace_experts(self, tracer: Tracer, adapters: dict[str, Factors], args: Any, kwargs: Any) -> Tensor:
        module = self.module
        for function in (why_not_the_interface, _add_node):
            tracer.guard.add_code(function.__code__, {})
        for space, name in _skipped_bindings():
            tracer.guard.add_binding(space, name)
        if (reason := why_not_the_interface(module)) is not None:
            raise Refusal(reason)
        given = inspect.signature(type(module).forward).bind(module, *args, **kwargs).args[1:]
        if len(given) != 3 or not all(isinstance(x, Tensor) and x.ndim == 2 for x in given):
            raise Refusal("it is not given tokens, their experts and their weights as three matrices")
        return _add_node(tracer, module, adapters, self.precision, *given)


class ParallelExpertsPatch(ExpertsPatch):
    """The patch of experts that transformers has sharded. It goes inside that wrapper, where the weights are local."""

    def install(self) -> None:
        Patch.install(self)
        self._record, slots = record_of(self.module), hooks.forwards_within_parallelism(self.module)
        self.previous = getattr(*slots[0])
        for owner, name in slots:
            setattr(owner, name, self)
        self._slots: Callable[[], Any] = lambda: slots  # deepcopy fails on a cell, and leaves a function alone

    def remove(self) -> None:
        Patch.remove(self)
        for owner, name in self._slots():
            setattr(owner, name, self.previous)


def find(root: nn.Module) -> Findings:
    def match(module: nn.Module) -> Patch | None:
        if not (vars(module).keys() >= _FLAGS and _INTERFACE in sys.modules):
            return None
        if not (is_sharded := bool(hooks.forwards_within_parallelism(module))):
            require_class_forward(module)
        if (reason := why_not_the_interface(module)) is not None:
            raise Refusal(reason)
        return (ParallelExpertsPatch if is_sharded else ExpertsPatch)(module)

    return each_module(root, "experts", match)


def _add_node(
    tracer: Tracer, module: Any, adapters: dict[str, Factors], precision: str | None, x: Tensor, *routing: Tensor
) -> Tensor:
    """Traces the gate, and adds the experts as one node. The guard follows each attribute that this function names."""
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    weights = [getattr(module, name) for name in names]
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]
    dtype, is_transposed = weights[0].dtype, bool(module.is_transposed)
    for each in (each for each in (*weights, *biases) if each is not None):
        is_known = is_plain(each) or (type(each) is Mxfp4Weight and is_transposed and not each.requires_grad)
        if not is_known or each.dtype != dtype or dtype.itemsize < 2:
            raise Refusal("its weights are quantised, sharded or of several dtypes")
    if weights[0].ndim != 3 or weights[0].shape[0] != module.num_experts or adapters.keys() - names:
        raise Refusal("it does not have a matrix for each of its experts, or has an adapter on a bias")
    z = x.new_zeros(2, weights[0].shape[2 if is_transposed else 1])
    hidden = module._apply_gate(z) if module.has_gate else module.act_fn(z)
    with no_torch_functions():
        gate, dtype = gate_between(tracer.value_of(z), tracer.value_of(hidden)), matmul_dtype(weights[0])
        may_stay_packed = set(map(type, weights)) == {Mxfp4Weight} and may_read_packed(x)
        may_stay_packed &= forced_backend("moe") in (None, "triton")
    if gate is None:
        raise Refusal("its gate or its activation is none that `ops.moe` has")
    operands = (operand_of(each, dtype) if type(each) is Mxfp4Weight else each for each in weights)
    layers = tuple(zip(operands, biases, map(adapters.get, names), strict=True))
    options = is_transposed, gate, precision, may_stay_packed
    return tracer.leaf(_run, zeros_like, x, *routing, layers, *options, kind="experts")


def _run(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    layers: Any,
    is_transposed: bool,
    gate: ExpertGate,
    precision: str | None,
    may_stay_packed: bool,
) -> Tensor:
    first, last = (_layer_of(is_transposed, *layer) for layer in layers)
    if may_stay_packed and 0 < indices.numel() <= _MAX_PACKED_ROWS * (count := len(layers[0][0].scales)):
        return packed_experts(x.to(layers[0][0].format.dtype), indices, weights, count, first, last, gate).to(x.dtype)
    first, last = (_expanded(layer) for layer in (first, last))
    if indices.numel() < _MIN_FP8_ROWS * len(first.weight) and floor.is_on_gpu(x):
        precision = None
    return experts(x.to(matmul_dtype(first.weight)), indices, weights, first, last, gate, precision).to(x.dtype)


def _layer_of(is_transposed: bool, weight: Any, bias: Tensor | None, factors: Factors | None) -> ExpertLayer:
    if is_transposed and type(weight) is not QuantizedWeight:
        weight = weight.mT
    if factors is None:
        return ExpertLayer(weight, bias)
    left, right = factors
    return ExpertLayer(weight, bias, left.mT, right.mT) if is_transposed else ExpertLayer(weight, bias, right, left)


def _expanded(layer: Any) -> Any:
    return layer._replace(weight=expanded(layer.weight).mT) if type(layer.weight) is QuantizedWeight else layer


def why_not_the_interface(module: Any) -> str | None:
    """Returns why the module's forward may not compute what the interface says. The guard follows what this names."""
    interface, forward = sys.modules[_INTERFACE], type(module).forward
    if not _dispatches_through(forward, interface.ALL_EXPERTS_FUNCTIONS):
        return "its forward is not that of transformers' experts interface"
    if any(vars(module).get(name) for name in _later_flags(interface.use_experts_implementation)):
        return "it does more than the two GEMMs and the gate of an expert"
    if (name := module.config._experts_implementation) not in _IMPLEMENTATIONS:
        return "another implementation of the experts was chosen"
    if not all(is_library(space[each]) for space, each in _skipped_bindings() if each in space):
        return "a function that it calls has been rebound"
    if name not in _EAGER:
        return None if is_library(interface.ALL_EXPERTS_FUNCTIONS[name]) else "its implementation has been replaced"
    # The eager loop is the class's own, and need not call the gate.
    is_own = (
        is_library(forward.__wrapped__) and is_library(type(module)._apply_gate) and "_apply_gate" not in vars(module)
    )
    return None if is_own else "its eager loop or its gate is not a library's code"


def _skipped_bindings() -> Iterator[tuple[dict[str, Any], str]]:
    return itertools.product((vars(sys.modules[_INTERFACE]), vars(F)), _SKIPPED)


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
