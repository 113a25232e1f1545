"""A user's launchers as a `KernelOp`.

They may do anything, so they get no launch plans. The reference gives the shapes of their results.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.autograd import KernelOp, Tensors
from megawatt.runtime.device import interpreting
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.runtime.observer import observed


class Launchers(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[..., Any] | None = None


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


class UserKernelOp(KernelOp):
    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        launchers: Launchers,
        options: type[Any],
        inputs: int,
        outputs: int,
    ) -> None:
        self.reference, self.launchers = reference, launchers
        super().__init__(f":{name}", options, inputs=inputs, outputs=outputs, keep=lambda inputs, *_: inputs)

    def _launcher(self, direction: str) -> Callable[..., Tensors]:
        method = self._run_forward if direction == "forward" else self._run_backward

        def launcher(*arguments: Any) -> Tensors:
            first = next(x for x in arguments if isinstance(x, Tensor))
            if interpreting():
                importlib.import_module("megawatt.runtime.interpreter")  # kernel[grid] needs its fixes too
            with torch.cuda.device(first.device) if first.is_cuda else nullcontext(), private.no_autocast():
                return method(*(x.contiguous() if isinstance(x, Tensor) else x for x in arguments))

        launcher.__name__ = f"{self.name}_{direction}"
        return lambda *arguments: observed(launcher, arguments)

    def _run_forward(self, *arguments: Any) -> Tensors:
        *inputs, options = arguments
        if launches_skipped.value:
            return tuple(x.new_empty(x.shape) for x in as_tuple(self.reference(*inputs, **options._asdict())))
        outputs = as_tuple(self.launchers.forward(*inputs, **options._asdict()))
        if len(outputs) != self.outputs or not all(isinstance(x, Tensor) for x in outputs):
            kinds = ", ".join(type(x).__name__ for x in outputs)
            raise TypeError(f"the forward of {self.name} must return {self.outputs} tensor(s), and gave: {kinds}")
        return _unaliased(outputs, inputs)

    def _run_backward(self, *arguments: Any) -> Tensors:
        *tensors, needs, options = arguments
        upstream, inputs, named = tensors[: self.outputs], tensors[self.outputs :], options._asdict()
        if launches_skipped.value:
            return tuple(x.new_empty(x.shape) if need else None for x, need in zip(inputs, needs, strict=True))
        if any(grad is None for grad in upstream):
            meta_outputs = as_tuple(self.reference(*(x if x is None else x.to("meta") for x in inputs), **named))
            device = next(grad for grad in upstream if grad is not None).device
            upstream = [
                torch.zeros_like(s, device=device) if g is None else g
                for g, s in zip(upstream, meta_outputs, strict=True)
            ]
        backward = self.launchers.backward or functools.partial(self._reference_backward, needs)
        grads = as_tuple(backward(*upstream, *inputs, **named))
        if len(grads) != len(inputs):
            raise TypeError(f"the backward of {self.name} must return {len(inputs)} gradient(s), and gave {len(grads)}")
        for at, (grad, x, need) in enumerate(zip(grads, inputs, needs, strict=True)):
            if need and (grad is None or grad.shape != x.shape):
                found = None if grad is None else list(grad.shape)
                raise ValueError(f"gradient {at} of {self.name} must have shape {list(x.shape)}, got {found}")
        return _unaliased(
            [g.to(x.dtype) if need else None for g, x, need in zip(grads, inputs, needs, strict=True)], tensors
        )

    def _reference_backward(self, needs: Sequence[bool], *tensors: Any, **named: Any) -> Tensors:
        upstream, inputs = tensors[: self.outputs], tensors[self.outputs :]

        def reference_of_needed(*needed: Tensor) -> list[Tensor]:
            given = iter(needed)
            full = (next(given) if need else x for x, need in zip(inputs, needs, strict=True))
            return [x for x in as_tuple(self.reference(*full, **named)) if x.is_floating_point()]

        vjp = torch.func.vjp(reference_of_needed, *(x for x, need in zip(inputs, needs, strict=True) if need))[1]
        grads = iter(vjp([grad for grad in upstream if grad.is_floating_point()]))
        return tuple(next(grads) if need else None for need in needs)


def _unaliased(results: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> Tensors:
    """Returns the results contiguous and aliasing nothing, as the fake implementation tells torch.compile they are."""
    seen, unaliased = {x.untyped_storage()._cdata for x in given if x is not None}, []
    for x in results:
        if x is not None:
            shares = x.untyped_storage()._cdata in seen or x.storage_offset()
            x = x.clone(memory_format=torch.contiguous_format) if shares else x.contiguous()
            seen.add(x.untyped_storage()._cdata)
        unaliased.append(x)
    return tuple(unaliased)
