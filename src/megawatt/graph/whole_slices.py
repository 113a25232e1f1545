"""Leaves out of a trace the slices, splits and concatenations that give back all of a tensor."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megawatt.graph.sizes import Size
from megawatt.graph.tracer import Tracer
from megawatt.runtime import private


class WholeSlices(TorchFunctionMode):
    """A mode above the tracer's that takes `x[..., -length:]`, `tensor_split(x, [length])` and `cat([x])`.

    A recurrent layer uses them to drop or keep past tokens, of which a traced call has none.
    """

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tracer = kwargs or {}, self._tracer
        with private.no_torch_functions(), private.no_dispatch_modes():
            if function is Tensor.__getitem__ and _takes_all(*args):
                return self._same_as(args[0], args[0].view_as(args[0]))
            if function is torch.cat and len(args) == len(args[0]) == 1 and kwargs.keys() <= {"dim"}:
                return self._same_as(args[0][0], args[0][0].clone())
            if function is torch.tensor_split and len(args) == 2 and type(args[1]) is list:
                x, axis = args[0], kwargs.get("dim", 0)
                if list(map(_number, args[1])) == [x.shape[axis]]:
                    if type(args[1][0]) is int:
                        tracer.sizes.check_fixed(args[1][0])
                    # The tracer does not know the empty part, and refuses code that computes with it.
                    return self._same_as(x, x.view_as(x)), x.narrow(axis, 0, 0)
        return function(*args, **kwargs)

    def _same_as(self, x: Tensor, result: Tensor) -> Tensor:
        self._tracer.bind(result, self._tracer.value_of(x))
        return result


def _number(size: Any) -> Any:
    return size.value if type(size) is Size else size


def _takes_all(x: Tensor, index: Any) -> bool:
    if type(index) is not tuple or len(index) != x.ndim or not all(type(part) is slice for part in index):
        return False
    return all(
        part.stop is part.step is None and (part.start is None or _is_minus(part.start, length))
        for part, length in zip(index, x.shape, strict=True)
    )


def _is_minus(start: Any, length: int) -> bool:
    return start.value == -length if type(start) is Size else length == 1 and start == -1
