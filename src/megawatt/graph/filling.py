"""Traces an empty tensor that is filled slice by slice, as DeepSeek's keys are, as the concatenation of the slices."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megawatt.graph.tracer import FILLED_UNSEEN, Tracer, is_unfilled
from megawatt.runtime import private
from megawatt.runtime.ir import Value
from megawatt.runtime.replay.aten import tensors_in


class _Slice(NamedTuple):
    view: Tensor  # kept so that its id is not reused
    target: Tensor
    columns: range


class _Part(NamedTuple):
    columns: range
    source: Tensor
    value: Value  # of the source when it was copied


class SliceFilling(TorchFunctionMode):
    """A mode above the tracer's that takes `empty[..., a:b].copy_(x)`.

    The tracer never sees these slices. Until they cover the last axis, any other use of them or of the tensor is
    refused, as the tracer would have refused the first slice.
    """

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._slices: dict[int, _Slice] = {}  # by the view's id
        self._parts: dict[int, list[_Part]] = {}  # by the target's id

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and self._slices_an_empty_tensor(*args):
            return self._slice(*args)
        if function is Tensor.copy_ and id(args[0]) in self._slices and len(args) == 2 and type(args[1]) is Tensor:
            self._copy(self._slices[id(args[0])], args[1])
            return args[0]
        is_pending = bool(self._parts) and any(id(x) in self._parts for x in tensors_in((args, kwargs)))
        result = function(*args, **kwargs or {})
        if is_pending and (result is None or tensors_in(result)):  # its shape may be read
            self._tracer.refuse(FILLED_UNSEEN)
        return result

    def _slices_an_empty_tensor(self, x: Tensor, index: Any) -> bool:
        if type(index) is not tuple or len(index) != 2 or index[0] is not ... or type(index[1]) is not slice:
            return False
        is_fixed = all(type(n) in (int, type(None)) for n in (index[1].start, index[1].stop)) and index[1].step is None
        with private.no_torch_functions():
            if not is_fixed or type(x) is not Tensor or not is_unfilled(value := self._tracer.value_of(x)):
                return False
        return not (value.requires_grad or self._tracer.sizes.is_dynamic(value.shape[-1]))

    def _slice(self, target: Tensor, index: Any) -> Tensor:
        with private.no_torch_functions(), private.no_dispatch_modes():
            view = target[index]
            self._slices[id(view)] = _Slice(view, target, range(target.shape[-1])[index[1]])
        self._parts.setdefault(id(target), [])
        return view

    def _copy(self, into: _Slice, source: Tensor) -> None:
        tracer, (view, target, columns) = self._tracer, into
        with private.no_torch_functions():
            fits = (source.shape, source.device) == (view.shape, view.device)
            dtype = view.dtype
            width = target.shape[-1]
        if not fits:
            tracer.refuse(FILLED_UNSEEN)
        source, parts = source.to(dtype), self._parts[id(target)]
        parts.append(_Part(columns, source, self._value_of(source)))
        parts.sort(key=lambda part: part.columns.start)
        if [*itertools.chain.from_iterable(part.columns for part in parts)] != [*range(width)]:
            return
        if any(self._value_of(part.source) is not part.value for part in parts):  # it has been written into since
            tracer.refuse(FILLED_UNSEEN)
        joined = torch.cat([part.source for part in parts], -1)
        with private.no_torch_functions(), private.no_dispatch_modes():
            target.copy_(joined)  # so that it needs a gradient if they do
            tracer.bind(target, tracer.value_of(joined))
        del self._parts[id(target)]
        self._slices = {key: each for key, each in self._slices.items() if each.target is not target}

    def _value_of(self, x: Tensor) -> Value:
        with private.no_torch_functions():
            value: Value = self._tracer.value_of(x)
        return value
