"""Traces a call: runs it once on placeholder tensors, under the tracer and the monitor."""

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from megawatt.graph.call import TENSOR_TYPES, Call, order_of
from megawatt.graph.composite import composite_of
from megawatt.graph.guard import Guard
from megawatt.graph.layouts import in_order
from megawatt.graph.monitor import Trust, monitoring
from megawatt.graph.sizes import PrimeCollision, Size, Sizes
from megawatt.graph.tracer import FILLED_UNSEEN, Opaque, Tracer, active_tracer, drop, is_unfilled
from megawatt.runtime.ir import Program, Value
from megawatt.runtime.modes import is_capturing
from megawatt.runtime.private import no_subclass_functions, pytree
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay.aten import storage_of


class Trace(NamedTuple):
    program: Program  # its inputs are those of the call, and then its dynamic sizes
    indices: Sequence[int]  # of the held tensors among the guard's
    constants: Sequence[Tensor]  # the held tensors after those
    leaves: Sequence[Any]  # of the output, with the class Value in the place of each of the program's
    tree: Any
    visited: Sequence[Any]  # the patches that the call passed through
    packed: Sequence[int] = ()  # the places, among the held tensors, of subclasses whose memory is all that is read

    def held(self, guard: Guard) -> list[Tensor]:
        held = [*map(guard.tensors().__getitem__, self.indices), *self.constants]
        if self.packed:  # a subclass would run Python whenever a launch plan reads its address or its shape
            with no_subclass_functions():
                for at in self.packed:
                    held[at] = held[at].as_subclass(torch.nn.Parameter)
        return held

    def output_of(self, results: Sequence[Any]) -> Any:
        if self.tree.is_leaf() and results:
            return results[0]
        given = iter(results)
        return pytree.tree_unflatten([next(given) if leaf is Value else leaf for leaf in self.leaves], self.tree)

    def why_no_graph(self, device: torch.device) -> str | None:
        held, inputs, nodes, _ = self.program
        if any(x.is_tensor and x.device != device for x in (*held[: len(self.indices)], *inputs, *nodes)):
            return "not all of its tensors are on one GPU"
        return next((f"it needs the host for {node.kind}" for node in nodes if node.is_eager), None)


def trace(
    function: Callable[..., Any], call: Call, guard: Guard, sizes: Sizes, trust: Trust, keeps_layout: bool = True
) -> Trace:
    """Returns the trace of a call, or raises Refusal if it cannot be replayed. Either way, it changes nothing.

    With `keeps_layout`, the outputs will have their axes in memory in the order that they had here.
    """
    if any(is_capturing(x) for x in call.inputs if isinstance(x, Tensor)):
        raise Refusal("it first came within a CUDA graph")
    while True:
        sizes.choose_primes(n for axes in (*call.axes, *(x.shape for x in guard.tensors())) for n in axes if n > 0)
        try:
            return _trace(function, call, Tracer(guard, sizes, trust == "asked"), trust, keeps_layout)
        except PrimeCollision:
            continue


def _trace(function: Callable[..., Any], call: Call, tracer: Tracer, trust: Trust, keeps_layout: bool) -> Trace:
    sizes, tracer.empty_layer, tracer.has_empty_states = tracer.sizes, call.empty_layer, call.has_empty_states
    placeholders = [
        _placeholder(x, axes, tracer, call.dynamic is not None) for x, axes in zip(call.inputs, call.axes, strict=True)
    ]
    inputs = [*map(tracer.value_of, placeholders), *tracer.size_inputs]
    args, kwargs = call.rebuilt(placeholders, [Size(sizes, prime) for prime in sizes.primes])
    leaves_before, tree_before = pytree.tree_flatten((args, kwargs))
    devices = {x.device for x in call.inputs if isinstance(x, Tensor) and x.is_cuda}
    try:
        with (
            active_tracer.set_to(tracer),
            torch.random.fork_rng(devices),
            saved_tensors_hooks(drop, drop),
            monitoring(tracer.guard, trust),
            tracer.ops,
            tracer,
        ):
            output = function(*args, **kwargs)
    except Exception as error:  # the stock code raises it again if the real call deserves it
        raise Refusal(tracer.refusal or f"its trace failed with {type(error).__name__}: {error}") from None
    if tracer.refusal is not None:  # the call caught it
        raise Refusal(tracer.refusal)
    leaves_after, tree_after = pytree.tree_flatten((args, kwargs))
    if tree_after != tree_before or any(map(operator.is_not, leaves_after, leaves_before)):
        raise Refusal("it changes a container that it is given")
    leaves, tree = pytree.tree_flatten(output)
    known = (type(leaf) is Opaque or isinstance(leaf, Tensor | numbers.Number | str | None) for leaf in leaves)
    if not all(known) or Size in map(type, leaves):
        raise Refusal("it returns more than tensors")
    results = [leaf for leaf in leaves if isinstance(leaf, Tensor) or type(leaf) is Opaque]
    outputs = list(map(tracer.value_of, results))
    if any(map(is_unfilled, outputs)):
        raise Refusal(FILLED_UNSEEN)
    program = Program(list(tracer.held.values()), inputs, [*tracer.prologue, *tracer.nodes], outputs)
    program, constants = _folded(_with_own_outputs(program, tracer, results, keeps_layout))
    leaves = [Value if isinstance(leaf, Tensor) or type(leaf) is Opaque else leaf for leaf in leaves]
    # A static graph, which only fixed sizes have, knows the held tensors by their identity.
    packed = () if call.dynamic is None else _packed_among(tracer.guard.tensors(), list(tracer.held))
    return Trace(program, list(tracer.held), constants, leaves, tree, list(tracer.visited), packed)


def _packed_among(tensors: Sequence[Tensor], indices: Sequence[int]) -> list[int]:
    composites = (composite_of(type(tensors[index])) for index in indices)
    return [at for at, composite in enumerate(composites) if composite is not None and composite.linear is None]


def _placeholder(x: Any, axes: Sequence[int], tracer: Tracer, is_dynamic: bool) -> Any:
    if type(x) not in TENSOR_TYPES:
        return Opaque(tracer, tracer.graph.input(), type(x))
    if is_dynamic:
        shape = [n if n >= 0 else tracer.sizes.primes[-1 - n] for n in axes]
        made = torch.empty_permuted(shape, order_of(x), dtype=x.dtype, device=x.device).zero_()
        made.requires_grad_(x.requires_grad)
    else:
        made = x.view_as(x)  # an argument may also be a part of the module, this time only
    tracer.take(made)
    return made


def _with_own_outputs(program: Program, tracer: Tracer, results: Sequence[Any], keeps_layout: bool) -> Program:
    """Gives an output memory of its own if it had that, which merged and dropped nodes may have cost it."""
    nodes, outputs, graph = list(program.nodes), list[Value](), tracer.graph
    varying, owners = program.downstream((*program.held, *program.inputs)), dict[Value, Any]()
    storages = [storage_of(x) for x in results if type(x) is not Opaque]
    for value, x in zip(program.outputs, results, strict=True):
        if type(x) is not Opaque and (storage := storage_of(x)) not in tracer.ops.foreign:
            if value.base.is_input or value not in varying or owners.setdefault(value.base, storage) != storage:
                nodes.append(value := graph.call(torch.clone, (value,), like=x, is_effect=value not in varying))
            # Outputs that share memory go on sharing it. Only an image's layout is changed by a rule.
            if keeps_layout and (x.ndim > 3 or storages.count(storage) == 1):
                function, rest = (Tensor.contiguous, ()) if x.is_contiguous() else (in_order, (order_of(x),))
                nodes.append(value := graph.call(function, (value, *rest), like=x, kind="permute"))
        outputs.append(value)
    return program._replace(nodes=nodes, outputs=outputs)


def _folded(program: Program) -> tuple[Program, Sequence[Tensor]]:
    """Folds constants: computes once what is the same in every call. Returns the new program and the constants."""
    identities = (node for node in program.nodes if node.kind == "eye")  # DoRA's, each as large as a weight
    values = program.live_into(program.downstream((*program.held, *program.inputs, *identities)))
    with torch.no_grad():
        constants = Program((), (), program.between((), values).nodes, values).compile()()
    for value, constant in zip(values, constants, strict=True):
        value.note(constant=constant)
    rest = program.between([*program.inputs, *values], program.outputs)
    return Program([*program.held, *values], program.inputs, rest.nodes, program.outputs).copy(), constants
