"""The norm, the rotation and the joining of several streams' heads, as the text's and the image's queries need."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.ops.norm.op import DISPATCHERS
from megawatt.ops.norm.reference import normalize
from megawatt.ops.precision import upcast
from megawatt.ops.rope import op
from megawatt.ops.rope.options import RopeOptions
from megawatt.ops.rope.reference import rotate
from megawatt.runtime.autograd import KernelOp, Tensors
from megawatt.runtime.backends import Backend
from megawatt.runtime.device import why_no_kernel

MAX_STREAMS = 3
MAX_WIDTH = 16384  # of a token, which stays in registers, with each head padded to a power of two


class Stream(NamedTuple):
    """The heads of one stream, such as the text or the image, with their norm's parameters and RoPE tables.

    x is [B, S, H, D], with D even. The tables are [B or 1, S, H or 1, R], and get no gradient.
    """

    x: Any = None
    weight: Any = None  # [D], or [H * D] for a norm across heads
    bias: Any = None
    cos: Any = None  # None for a stream that is not rotated
    sin: Any = None


class JoinOptions(NamedTuple):
    x_dtype: torch.dtype
    dtype: torch.dtype
    norm: str = ""  # "layer_norm" or "rms_norm"
    across_heads: bool = False
    eps: float = 0.0
    offset: float = 0.0  # added to the weights
    interleaved: bool = True  # these two are as in `RopeOptions`
    tables: str = "elements"
    second_start: int = 0  # the first token of each later stream, which the op fills in
    third_start: int = 0


def join_heads(streams: Sequence[Stream], options: JoinOptions) -> Tensor:
    """Normalises and rotates each stream's heads, and returns them all as one tensor [B, total S, H, D].

    The caller has checked the shapes.
    """
    is_rotated = any(stream.cos is not None for stream in streams)
    joined: Tensor = _dispatchers["rope" if is_rotated else options.norm](streams, options)
    return joined


def reference(streams: Sequence[Stream], options: JoinOptions) -> Tensor:
    layout, results = RopeOptions(options.interleaved, options.interleaved, options.tables), []
    for x, weight, bias, cos, sin in streams:
        y = upcast(x)
        if options.norm:
            rows, center = y.flatten(2) if options.across_heads else y, options.norm == "layer_norm"
            y = normalize(rows, weight, bias, center=center, eps=options.eps, offset=options.offset).reshape(x.shape)
        results.append((y if cos is None else rotate(y, cos, sin, layout)).to(options.dtype))
    return torch.cat(results, 1)


def streams_in(flat: Sequence[Any]) -> list[Stream]:
    size = len(Stream._fields)
    return [Stream(*flat[start : start + size]) for start in range(0, len(flat), size)]


def _save_for_backward(inputs: Tensors, _: Tensors, options: JoinOptions) -> Tensors:
    return tuple(itertools.chain(*(each if options.norm else each._replace(x=None) for each in streams_in(inputs))))


_kernel = KernelOp(
    "megawatt.ops.rope.kernel.joined:join_heads",
    JoinOptions,
    inputs=MAX_STREAMS * len(Stream._fields),
    outputs=1,
    keep=_save_for_backward,
)


def _run_kernel(streams: Sequence[Stream], options: JoinOptions) -> Any:
    padded = [*streams, *[Stream()] * (MAX_STREAMS - len(streams))]
    second, third, _ = itertools.accumulate(0 if each.x is None else each.x.shape[1] for each in padded)
    return _kernel(*itertools.chain(*padded), options._replace(second_start=second, third_start=third))[0]


_BACKENDS = (
    Backend("triton", _run_kernel, lambda streams, _: why_no_kernel(*itertools.chain(*streams))),
    Backend("reference", reference),
)
_dispatchers = {name: plain.variant(*_BACKENDS) for name, plain in (DISPATCHERS | {"rope": op.dispatch}).items()}
