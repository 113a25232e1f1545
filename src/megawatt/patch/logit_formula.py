"""The recipe for logits that have not been built."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten

Operands = Sequence[Any]  # the head's input, its weight, and its bias or None
Step = tuple[Any, Any]  # the name of a tensor's method and its argument, or one of VIEWS and its arguments
RESHAPES = (aten.view.default, aten._unsafe_view.default)
VIEWS = (*RESHAPES, aten.slice.Tensor, aten.select.int, aten.transpose.int, aten.permute.default)


class Formula(NamedTuple):
    """A GEMM of the operands in `dtype`, and then the model's own scaling, capping and views."""

    dtype: torch.dtype
    steps: tuple[Step, ...] = ()

    def __call__(self, operands: Operands) -> Tensor:
        with torch.autocast(operands[0].device.type, enabled=False):
            # Not F.linear, which a function mode of ours may defer again.
            return after(aten.linear(*(None if x is None else x.to(self.dtype) for x in operands)), self.steps)

    def scale_and_cap(self) -> tuple[float, float | None] | None:
        """Returns (scale, cap) if the steps come to cap * tanh(scale * x / cap), or to scale * x with no cap."""
        inner, outer = 1.0, None
        for name, argument in self.steps:
            factor = argument if name == "mul" else 1 / argument if name == "div" else 1.0
            if outer is None:
                inner, outer = inner * factor, 1.0 if name == "tanh" else None
            elif name == "tanh":
                return None
            else:
                outer *= factor
        scale = inner * (outer or 1.0)
        return None if outer is not None and outer < 0 else (1.0 if abs(scale - 1) < 1e-12 else scale, outer)

    def then(self, name: Any, argument: Any) -> "Formula":
        return self._replace(steps=(*self.steps, (name, argument)))

    def before_views(self) -> "Formula":
        """Returns the formula of the tensor whose memory the result shares."""
        count = max((at + 1 for at, (name, _) in enumerate(self.steps) if name not in VIEWS), default=0)
        return self._replace(steps=self.steps[:count])

    def viewed(self, operands: Operands, class_axis: int) -> Operands | None:
        """Returns operands whose GEMM gives the viewed logits, with `class_axis` moved last, if there are such."""
        hidden, weight, bias = operands
        axis = hidden.ndim - 1  # which holds the classes in the logits, and the features in `hidden`
        for op, args in (step for step in self.steps if step[0] in VIEWS):
            if op in RESHAPES:
                if axis != hidden.ndim - 1 or args[0][-1:] != (len(weight),):
                    return None
                hidden, axis = hidden.reshape(*args[0][:-1], hidden.shape[-1]), len(args[0]) - 1
            elif op is aten.permute.default:
                hidden, axis = op(hidden, *args), [each % hidden.ndim for each in args[0]].index(axis)
            elif op is aten.transpose.int:
                first, second = (each % hidden.ndim for each in args)
                hidden, axis = op(hidden, *args), {first: second, second: first}.get(axis, axis)
            elif (cut := (*args, 0)[0] % hidden.ndim) != axis:
                hidden, axis = op(hidden, *args), axis - (op is aten.select.int and cut < axis)
            elif op is aten.slice.Tensor:  # as of a padded vocabulary
                weight, bias = (None if x is None else op(x, 0, *args[1:]) for x in (weight, bias))
            else:
                return None
        if axis != class_axis % hidden.ndim:
            return None
        return hidden if axis == hidden.ndim - 1 else hidden.movedim(axis, -1), weight, bias


def after(logits: Tensor, steps: Sequence[Step]) -> Tensor:
    for name, argument in steps:
        if name in VIEWS:
            logits = name(logits, *argument)
        else:
            logits = getattr(logits, name)(*(() if argument is None else (argument,)))
    return logits
