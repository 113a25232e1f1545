"""Several ops as one node of autograd, with a tape for each direction."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megawatt.runtime.autograd import refuse_second_derivative
from megawatt.runtime.backends import Ledger, forces_reference, forcing
from megawatt.runtime.tapes import shelf
from megawatt.runtime.tapes.graphed import Graphs
from megawatt.runtime.tapes.recorder import Recorder, Unrepeatable
from megawatt.runtime.tapes.tape import Layout, Place, Tape, layout_of
from megawatt.runtime.watchers import is_watched


class Region(NamedTuple):
    forward: Tape  # gives the outputs, and then what the backward reads
    backward: Tape | None  # takes the gradients of the outputs that have any, and then those
    layouts: Sequence[Layout | None]  # of each output's gradient
    ran: set[tuple[str, str]]


def replayed(
    function: Callable[..., Sequence[Tensor]],
    settings: Hashable,
    tensors: Sequence[Tensor | None],
    *,
    counts: bool = True,
    graphs: Graphs | None = None,
) -> Sequence[Tensor] | None:
    """function(*tensors), or None if there is no tape for it yet.

    Beside the tensors, the function may depend only on `settings`. It gets no tape if it reads another tensor or a
    value, writes into one of these, or raises `Unrepeatable`.
    """
    given = [x for x in tensors if x is not None]
    # The reference is what a second derivative is run on, and a region has none.
    if is_watched() or forces_reference() or (layouts := shelf.key_of(given[0], tensors)) is None:
        return None
    device = given[0].device.type
    wanted = tuple([x.requires_grad for x in given]) if torch.is_grad_enabled() else ()
    casts = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    key = settings, layouts, wanted, casts, forcing(), torch._C._get_cudnn_sdp_enabled()
    region: Region | None
    region, due = shelf.look_up(key, counts)
    if due and not (given[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        with contextlib.suppress(Unrepeatable):
            region = _record(function, tensors)
        shelf.store(key, region)
    if region is None:
        return None
    Ledger.note(region.ran)
    replay = Tape.replay if graphs is None else graphs.replay
    if region.backward is None:
        return replay(region.forward, given)
    outputs: Sequence[Tensor] = MegawattRegion.apply(region, replay, *given)  # type: ignore[no-untyped-call]
    return outputs


class MegawattRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Region, replay: Callable[..., Any], *tensors: Tensor) -> Any:
        results, count = replay(region.forward, tensors), len(region.layouts)
        ctx.region, ctx.replay = region, replay
        ctx.save_for_backward(*results[count:])
        ctx.mark_non_differentiable(*(x for x, layout in zip(results, region.layouts, strict=False) if layout is None))
        return results[:count]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        refuse_second_derivative("block")
        given = [_laid_out(grad, layout) for grad, layout in zip(grads, ctx.region.layouts, strict=True) if layout]
        return None, None, *ctx.replay(ctx.region.backward, (*given, *ctx.saved_tensors))


def _laid_out(grad: Tensor, layout: Layout) -> Tensor:
    if grad.stride() == layout[1] and not grad.data_ptr() % 16:
        return grad
    return grad.new_empty_strided(*layout[:2]).copy_(grad)


def _as_kept(grad: Tensor | None, x: Tensor) -> Tensor | None:
    """Autograd would otherwise copy a weight's gradient into its layout, outside the tape."""
    if grad is None or not isinstance(x, nn.Parameter) or not x.is_contiguous() or grad.is_contiguous():
        return grad
    return grad.new_empty(x.shape).copy_(grad)


def _record(function: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor | None]) -> Region | None:
    """By a call in both directions whose results are dropped."""
    device = next(x for x in tensors if x is not None).device
    recorder, trains = Recorder(device), torch.is_grad_enabled()
    aliases = [None if x is None else recorder.take(x).requires_grad_(trains and x.requires_grad) for x in tensors]
    given = [x for x in aliases if x is not None]
    recorder.guarded = len(given)
    with torch.random.fork_rng([device] * (device.type == "cuda")), Ledger() as ledger, recorder.recording():
        outputs = function(*aliases)
    forward, recorder.steps, backward, saved = recorder.steps, [], None, []
    upstream = {at: recorder.take(torch.zeros_like(x)) for at, x in enumerate(outputs) if x.requires_grad}
    if upstream:
        roots, leaves = [outputs[at] for at in upstream], [x for x in given if x.requires_grad]
        with torch.autograd.set_multithreading_enabled(False), torch._C._DisableAutocast(), recorder.recording():
            found = iter(torch.autograd.grad(roots, leaves, list(upstream.values()), allow_unused=True))
            originals = [x for x in tensors if x is not None]
            grads = [_as_kept(next(found), x) if trains and x.requires_grad else None for x in originals]
        places = [None if x is None else recorder.place_of(x) for x in grads]
        slots = [recorder.place_of(grad).slot for grad in upstream.values()]
        saved = sorted({slot for step in recorder.steps for slot in step.reads if slot < slots[0]})
        backward = Tape(recorder.steps, [*slots, *saved], places)
    results = list(map(recorder.place_of, outputs))
    tape = Tape(forward, range(len(given)), [*results, *map(Place, saved)])
    layouts = [layout_of(upstream[at]) if at in upstream else None for at in range(len(outputs))]
    # Autograd knows an output by its identity, so two cannot be one tensor.
    return (
        None
        if recorder.spoiled or len(set(results)) < len(results)
        else Region(tape, backward, layouts, ledger.entries)
    )
