"""A region that is its own activation checkpoint: its backward's launch plan begins with its forward's launches."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.autograd import require_plain_backward
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.modes import RandomState
from megawatt.runtime.replay.plan import LaunchPlan, layout_of
from megawatt.runtime.replay.plan_graphs import PlanGraphs
from megawatt.runtime.replay.region import Region, region_for, with_layout


def replayed_checkpoint(
    function: Callable[..., Sequence[Tensor]],
    identity: Hashable,
    arguments: Sequence[Any],
    graphs: PlanGraphs | None,
    at_once: bool,
) -> Sequence[Tensor] | None:
    """Does what `replayed` does for a function of one result, and saves only the first argument."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    identity = identity, "checkpoint", torch.is_grad_enabled() and tuple([x.requires_grad for x in tensors])
    region = region_for(function, identity, arguments, tensors, at_once, recomputes=True)
    if region is None or tensors[0].data_ptr() % 16:
        return None
    BackendLog.note(region.backends)
    replay = LaunchPlan.replay if graphs is None or region.is_random else graphs.replay
    return replay(region.forward, tensors) if region.backward is None else (_apply(region, replay, *tensors),)


class MegawattCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Region, replay: Callable[..., Any], x: Tensor, *others: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        # As with PyTorch's checkpoint, a hook that offloads saved tensors gets the input and no weight.
        ctx.save_for_backward(x)
        ctx.region, ctx.replay, ctx.layout, ctx.others = region, replay, layout_of(x), others
        ctx.random = RandomState(x.device) if region.is_random else None
        return replay(region.forward, (x, *others))[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        require_plain_backward("block", (grad,))
        (x,), others = ctx.saved_tensors, ctx.others
        if not private.keeps_graph():
            ctx.others = None
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        given = with_layout(grad, ctx.region.layouts[0], grad), with_layout(x, ctx.layout, x)
        with ctx.random.restored() if ctx.random else contextlib.nullcontext():
            return None, None, *ctx.replay(ctx.region.backward, (*given, *others))


_apply = private.bare_apply(MegawattCheckpoint)
