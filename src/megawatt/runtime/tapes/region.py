"""Several ops as one node of autograd, with a tape for each direction."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from megawatt.runtime.autograd import refuse_second_derivative
from megawatt.runtime.backends import Ledger, forcing
from megawatt.runtime.tapes import shelf
from megawatt.runtime.tapes.recorder import Recorder, Unrepeatable
from megawatt.runtime.tapes.tape import Layout, Place, Tape, layout_of


class Region(NamedTuple):
    forward: Tape  # gives the output, and then what the backward reads
    backward: Tape | None  # takes the output's gradient, and then those
    layout: Layout  # of that gradient
    ran: set[tuple[str, str]]


def replayed(
    function: Callable[..., Tensor], settings: Hashable, tensors: Sequence[Tensor | None], counts: bool = True
) -> Tensor | None:
    """function(*tensors), or None if there is no tape for it yet.

    Beside the tensors, the function may depend only on `settings`. It gets no tape if it reads another tensor or a
    value, writes into one of these, or raises `Unrepeatable`.
    """
    given = [x for x in tensors if x is not None]
    if is_watched() or (layouts := shelf.key_of(given[0], tensors)) is None:
        return None
    device = given[0].device.type
    wanted = tuple([x.requires_grad for x in given]) if torch.is_grad_enabled() else ()
    casts = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    key = settings, layouts, wanted, casts, forcing(), torch._C._get_cudnn_sdp_enabled()
    region, due = shelf.look_up(key, counts)
    if due and not (given[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        with contextlib.suppress(Unrepeatable):
            region = _record(function, tensors)
        shelf.store(key, region)
    if region is None:
        return None
    Ledger.note(region.ran)
    out: Tensor = region.forward.replay(given)[0] if region.backward is None else MegawattRegion.apply(region, *given)  # type: ignore[no-untyped-call]
    return out


def is_watched() -> bool:
    """Checkpointing, for one, needs a recomputation to save what its forward did, even if a tape was made between."""
    return (
        torch.compiler.is_compiling()
        or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.is_anomaly_enabled()
    )


class MegawattRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Region, *tensors: Tensor) -> Any:
        out, *saved = region.forward.replay(tensors)
        ctx.region = region
        ctx.save_for_backward(*saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivative("block")
        shape, strides, _ = ctx.region.layout
        if grad.stride() != strides or grad.data_ptr() % 16:
            grad = grad.new_empty_strided(shape, strides).copy_(grad)
        return None, *ctx.region.backward.replay((grad, *ctx.saved_tensors))


def _record(function: Callable[..., Tensor], tensors: Sequence[Tensor | None]) -> Region | None:
    """By a call in both directions whose results are dropped."""
    device = next(x for x in tensors if x is not None).device
    recorder, trains = Recorder(device), torch.is_grad_enabled()
    aliases = [None if x is None else recorder.take(x).requires_grad_(trains and x.requires_grad) for x in tensors]
    given = [x for x in aliases if x is not None]
    recorder.guarded = len(given)
    with torch.random.fork_rng([device] * (device.type == "cuda")), Ledger() as ledger, recorder.recording():
        out = function(*aliases)
    forward, recorder.steps, backward, saved = recorder.steps, [], None, []
    grad = recorder.take(torch.zeros_like(out))
    if out.requires_grad:
        with torch.autograd.set_multithreading_enabled(False), torch._C._DisableAutocast(), recorder.recording():
            found = iter(torch.autograd.grad(out, [x for x in given if x.requires_grad], grad, allow_unused=True))
        grads = [next(found) if x.requires_grad else None for x in given]
        places, first = [None if x is None else recorder.place_of(x) for x in grads], recorder.place_of(grad).slot
        saved = sorted({slot for step in recorder.steps for slot in step.reads if slot < first})
        backward = Tape(recorder.steps, [first, *saved], places)
    tape = Tape(forward, range(len(given)), [recorder.place_of(out), *map(Place, saved)])
    return None if recorder.spoiled else Region(tape, backward, layout_of(grad), ledger.entries)
