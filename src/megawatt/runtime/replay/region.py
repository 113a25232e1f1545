"""A region: several ops as one autograd node, with a launch plan for each direction."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from megawatt.runtime import private
from megawatt.runtime.autograd import require_plain_backward
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.forcing import forces_reference
from megawatt.runtime.ir import Value
from megawatt.runtime.modes import checkpoint_choices, forked_rng, is_capturing, is_transformed
from megawatt.runtime.replay import aten, cache
from megawatt.runtime.replay.plan import LaunchPlan, Layout, layout_of
from megawatt.runtime.replay.plan_graphs import PlanGraphs
from megawatt.runtime.replay.recorder import Recorder


class Region(NamedTuple):
    forward: LaunchPlan  # returns the outputs, and then the saved tensors
    backward: LaunchPlan | None  # takes the gradients of the outputs that have any, and then the saved tensors
    layouts: Sequence[Layout | None]  # of each output's gradient
    backends: set[tuple[str, str]]  # the (op, backend) pairs that ran
    is_random: bool  # its forward draws from PyTorch's generator


_CACHE_WEIGHT = 8  # relative to the plan of one op


def replayed(
    function: Callable[..., Sequence[Tensor]],
    identity: Hashable,
    arguments: Sequence[Any],
    graphs: PlanGraphs | None = None,
    at_once: bool = False,
) -> Sequence[Tensor] | None:
    """Returns function(*arguments), or None if there is no plan for it yet.

    The function must be known by `identity`, depend only on its arguments, and write into none of them. Those that are
    not tensors are part of the key. With `at_once` it is recorded in its first call, and under a checkpoint too.
    """
    if is_transformed():
        return None
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if cache.is_on_another_gpu(tensors[0]):
        return cache.on_gpu_of(tensors[0], replayed, function, identity, arguments, graphs, at_once)
    identity = identity, torch.is_grad_enabled() and tuple([x.requires_grad for x in tensors])
    choices, recomputes = checkpoint_choices()
    if choices is None:
        region = None if private.pack_hook() else region_for(function, identity, arguments, tensors, at_once)
    else:
        key = identity, *map(_offload_invariant_key, arguments)
        if key not in choices:
            may_replay = at_once and not recomputes
            choices[key] = region_for(function, identity, arguments, tensors, at_once) if may_replay else None
        region = choices[key]
    if region is None:
        return None
    BackendLog.note(region.backends)
    if region.backward is None:
        return region.forward.replay(tensors)
    replay = LaunchPlan.replay if graphs is None else graphs.replay
    outputs: Sequence[Tensor] = _apply(region, replay, *tensors)
    return outputs


def _offload_invariant_key(x: Any) -> Any:
    """Returns a key that CPU offloading preserves: a copy from the host may have other strides on axes of size 1."""
    return (x.shape, x.dtype, x.is_contiguous() or x.stride(), x.data_ptr() % 16) if isinstance(x, Tensor) else x


def region_for(
    function: Callable[..., Sequence[Tensor]],
    identity: Hashable,
    arguments: Sequence[Any],
    tensors: Sequence[Tensor],
    at_once: bool,
    recomputes: bool = False,
) -> Region | None:
    """Returns the region of a call, once it has one. With `recomputes`, its backward takes the forward's inputs."""
    # Second derivatives run on the reference backend, and a region has none.
    if forces_reference() or torch.is_anomaly_enabled() or (layouts := cache.key_of(tensors[0], arguments)) is None:
        return None
    region: Region | None
    region, should_record = cache.look_up((identity, layouts), at_once)
    if should_record and not is_capturing(tensors[0]):
        region = _record(function, arguments, tensors, recomputes)
        cache.store((identity, layouts), region, _CACHE_WEIGHT)
    return region


class MegawattRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Region, replay: Callable[..., Any], *tensors: Tensor) -> Any:
        results, count = replay(region.forward, tensors), len(region.layouts)
        ctx.region, ctx.replay = region, replay
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*results[count:])
        if None in region.layouts:
            ctx.mark_non_differentiable(*(results[index] for index in range(count) if region.layouts[index] is None))
        return results[:count]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        require_plain_backward("block", grads)
        if (first := next((grad for grad in grads if grad is not None), None)) is None:
            return (None,) * len(ctx.needs_input_grad)  # zeros would make an optimizer update unused weights
        given = [with_layout(x, layout, first) for x, layout in zip(grads, ctx.region.layouts, strict=True) if layout]
        return None, None, *ctx.replay(ctx.region.backward, (*given, *ctx.saved_tensors))


_apply = private.bare_apply(MegawattRegion)


def with_layout(grad: Tensor | None, layout: Layout, beside: Tensor) -> Tensor:
    shape, strides, dtype = layout
    if grad is None:
        return beside.new_empty_strided(shape, strides, dtype=dtype).zero_()
    if grad.stride() == strides and not grad.data_ptr() % 16:
        return grad
    return grad.new_empty_strided(shape, strides).copy_(grad)


def _in_parameter_layout(grad: Tensor | None, x: Tensor) -> Tensor | None:
    """Copies a weight's gradient into the weight's layout, which autograd would otherwise do outside the plan."""
    if grad is None or not isinstance(x, nn.Parameter) or not x.is_contiguous() or grad.is_contiguous():
        return grad
    return grad.new_empty(x.shape).copy_(grad)


def _recomputed(nodes: Sequence[Value], before_last_save: int, read: set[Value]) -> list[Value]:
    """Returns the forward's nodes up to the last tensor that is saved, as PyTorch's checkpoint runs them.

    It leaves out a GEMM whose result only a later launch reads, as where two branches of a block end in one sum.
    """
    kept, needed = [node for node in nodes[before_last_save:] if node in read], set(read)
    if any(node.kind != "allocation" or node.shape.numel() for node in kept):
        return list(nodes)
    for node in reversed(nodes[:before_last_save]):
        op = vars(node).get("aten")
        if node in needed or op is None or aten.name_of(op) not in aten.GEMMS or private.schema_of(op).is_mutable:
            kept.append(node)
            needed.update(node.reads)
    return kept[::-1]


def _record(
    function: Callable[..., Any], arguments: Sequence[Any], tensors: Sequence[Tensor], recomputes: bool
) -> Region | None:
    """Records a call in both directions, and drops its results."""
    recorder, before_last_save = Recorder(tensors[0].device), 0

    def pack_as_a_checkpoint(x: Tensor) -> Tensor:  # `checkpointing` knows it by its name
        nonlocal before_last_save
        before_last_save = len(recorder.nodes)
        return x.detach()

    # Either hook hides the recording from a checkpoint further out, which counts what is saved.
    hooks = saved_tensors_hooks(pack_as_a_checkpoint if recomputes else Tensor.detach, lambda x: x)
    with hooks, forked_rng(recorder.device), BackendLog() as backend_log:
        aliases, outputs = recorder.record(function, arguments)
    forward, backward = recorder.take(outputs), None
    # Autograd knows an output by its identity, so two cannot be one tensor.
    if not recorder.is_valid or len(set(forward.outputs)) < len(outputs):
        return None
    roots = [get_gradient_edge(x) for x in outputs if x.requires_grad]

    def differentiate(*given: Tensor) -> list[Tensor | None]:
        leaves = [x for x in aliases if isinstance(x, Tensor) and x.requires_grad]
        found = iter(torch.autograd.grad(roots, leaves, given, allow_unused=True))
        return [_in_parameter_layout(next(found), x) if x.requires_grad else None for x in tensors]

    upstream = [torch.zeros_like(x) if x.requires_grad else None for x in outputs]
    del outputs  # a real backward does not hold them either
    if given := [x for x in upstream if x is not None]:
        with torch.autograd.set_multithreading_enabled(False), private.no_autocast():
            program = recorder.take(recorder.record(differentiate, given)[1])
        read = {value for node in program.nodes for value in node.reads}
        saved = [value for value in (*forward.inputs[1:], *forward.nodes) if value in read]
        if recomputes:
            recomputed = _recomputed(forward.nodes, before_last_save, read)
            program, saved = program._replace(nodes=[*recomputed, *program.nodes]), [*forward.inputs[1:]]
        else:
            forward = forward._replace(outputs=[*forward.outputs, *saved])
        backward = LaunchPlan(program._replace(inputs=[*program.inputs, *saved]))
    layouts = [None if x is None else layout_of(x) for x in upstream]
    is_random = any(torch.Tag.nondeterministic_seeded in op.tags for x in forward.nodes if (op := vars(x).get("aten")))
    return Region(LaunchPlan(forward), backward, layouts, backend_log.entries, is_random) if recorder.is_valid else None
