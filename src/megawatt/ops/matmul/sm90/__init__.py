"""Products on Hopper, in CUDA C++: Gluon on Triton 3.6 can neither multicast nor make a tile 192 wide."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.matmul.product import Epilogue, Term
from megawatt.ops.matmul.sm90.arguments import POINTERS, Launch, address, prepare
from megawatt.runtime.launch import ceil_div

# PyTorch's allocator hands out the same addresses step after step, and to prepare a launch takes the host 0.1 ms.
_launches: dict[Any, Launch] = {}
_MOST_LAUNCHES = 8192


def run(terms: Sequence[Term], epilogue: Epilogue) -> Tensor | None:
    first, softmax = epilogue.outputs[0], epilogue.softmax
    tensors = (*sum(terms, ()), None, *epilogue.outputs, None, *epilogue.inputs)
    layouts = [None if x is None else (x.data_ptr(), x.shape, x.stride(), x.dtype) for x in tensors]
    capped = softmax is not None and softmax.cap is not None
    key = (epilogue.kind, epilogue.activation, epilogue.dropout > 0, epilogue.accumulate, capped, *layouts)
    if (launch := _launches.get(key)) is None:
        launch = prepare(terms, epilogue)
        if first.is_cuda and not launch.copies:
            if len(_launches) >= _MOST_LAUNCHES:
                _launches.clear()
            _launches[key] = launch

    plan, tiles = launch.plan, launch.plan.tiles
    partials = arrivals = sums = only_if = None
    if shares := (plan.units - plan.whole_tiles) * tiles.cluster:
        partials = first.new_empty(shares * tiles.tile_rows * tiles.cols, dtype=torch.float32)
        arrivals = first.new_zeros(shares // plan.splits * 8, dtype=torch.int32)
    extras: tuple[Tensor | None, ...] = (epilogue.seed, None, None)
    scalars = (epilogue.dropout, 0.0)
    if softmax is not None:
        sums, only_if = softmax.partials_for(ceil_div(first.shape[1], tiles.cols)), softmax.only_if
        extras, scalars = (softmax.labels, softmax.levels, sums), (softmax.scale, softmax.cap or 0.0)
    pointers = POINTERS.pack(*map(address, (partials, arrivals, only_if, *extras)), *scalars)
    launch.kernel.run(first.get_device(), plan.blocks, launch.maps, launch.terms + pointers + launch.schedule)
    return sums
