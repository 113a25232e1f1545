"""A region that is its own activation checkpoint: its backward's launch plan begins with its forward's launches."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.autograd import require_plain_backward
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.modes import RandomState, autocast_as_now
from megawatt.runtime.replay.cache import is_on_another_gpu, on_gpu_of
from megawatt.runtime.replay.plan import LaunchPlan, layout_of
from megawatt.runtime.replay.plan_graphs import PlanGraphs
from megawatt.runtime.replay.region import Region, region_for, with_layout


class _Call(NamedTuple):
    region: Region
    replay: Callable[..., Any]
    num_saved: int
    function: Callable[..., Sequence[Tensor]]
    constants: Sequence[Any]  # the arguments, with `Tensor` in the place of each tensor


def replayed_checkpoint(
    function: Callable[..., Sequence[Tensor]],
    identity: Hashable,
    arguments: Sequence[Any],
    num_saved: int,
    graphs: PlanGraphs | None,
    at_once: bool,
) -> Sequence[Tensor] | None:
    """Does what `replayed` does, and saves only the first `num_saved` arguments."""
    # A hook may give back a copy of a saved tensor, which must be able to take its layout.
    if private.pack_hook() and any(x.data_ptr() % 16 or 0 in x.stride() for x in arguments[:num_saved]):
        return None
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if is_on_another_gpu(tensors[0]):
        return on_gpu_of(tensors[0], replayed_checkpoint, function, identity, arguments, num_saved, graphs, at_once)
    identity = identity, "checkpoint", torch.is_grad_enabled() and tuple([x.requires_grad for x in tensors])
    if (region := region_for(function, identity, arguments, tensors, at_once, recomputes=True)) is None:
        return None
    BackendLog.note(region.backends)
    replay = LaunchPlan.replay if graphs is None or region.is_random else graphs.replay
    if region.backward is None:
        return replay(region.forward, tensors)
    constants = [Tensor if isinstance(x, Tensor) else x for x in arguments] if len(region.layouts) > 1 else ()
    outputs: Sequence[Tensor] = _apply(_Call(region, replay, num_saved, function, constants), *tensors)
    return outputs


class MegawattCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> Any:
        region, saved, device = call.region, tensors[: call.num_saved], tensors[0].device
        ctx.set_materialize_grads(False)
        # As with PyTorch's checkpoint, a hook that offloads saved tensors gets the inputs and no weight.
        ctx.save_for_backward(*saved)
        ctx.call, ctx.others = call, tensors[call.num_saved :]
        ctx.layouts = list(map(layout_of, saved)) if private.pack_hook() else None
        ctx.random = RandomState(device) if region.is_random else None
        ctx.autocast = autocast_as_now(device) if call.constants else None
        results = call.replay(region.forward, tensors)
        ctx.mark_non_differentiable(*(x for x, layout in zip(results, region.layouts, strict=True) if layout is None))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        require_plain_backward("block", grads)
        call, saved, others = ctx.call, ctx.saved_tensors, ctx.others
        if not private.keeps_graph():
            ctx.others = None
        pairs = [(grad, layout) for grad, layout in zip(grads, call.region.layouts, strict=True) if layout]
        given = [with_layout(grad, layout, grad) for grad, layout in pairs if grad is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        tensors = *(saved if ctx.layouts is None else map(with_layout, saved, ctx.layouts, saved)), *others
        with ctx.random.restored() if ctx.random else contextlib.nullcontext():
            if len(given) < len(pairs):
                return None, *_gradients_of_some_outputs(ctx, grads, tensors)
            return None, *call.replay(call.region.backward, (*given, *tensors))


def _gradients_of_some_outputs(ctx: Any, grads: Sequence[Tensor | None], tensors: Sequence[Tensor]) -> Any:
    """Recomputes without a plan. Zeros for an unused output would give its weights gradients, or spread its NaNs."""
    leaves = [x.detach().requires_grad_(needs) for x, needs in zip(tensors, ctx.needs_input_grad[1:], strict=True)]
    remaining = iter(leaves)
    with torch.enable_grad(), ctx.autocast():
        outputs = ctx.call.function(*[next(remaining) if x is Tensor else x for x in ctx.call.constants])
    roots, given = zip(*((x, grad) for x, grad in zip(outputs, grads, strict=True) if grad is not None), strict=True)
    found = iter(torch.autograd.grad(roots, [x for x in leaves if x.requires_grad], given, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in leaves]


_apply = private.bare_apply(MegawattCheckpoint)
