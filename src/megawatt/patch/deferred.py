"""A tensor whose values are computed only if something reads them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from megawatt.runtime import private

aten = torch.ops.aten


class Deferred(Tensor):
    """A lazy tensor with a true shape, dtype and device, and a place in autograd. Any op on it calls `compute()`."""

    _value: Tensor | None = None

    @classmethod
    def shell(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, **layout: Any) -> Self:
        return private.wrapper_subclass(cls, shape, dtype=dtype, device=device, **layout)

    def compute(self) -> Tensor:
        raise NotImplementedError

    def converted(self, dtype: torch.dtype, device: torch.device, alias: bool) -> "Deferred | None":
        """Returns the same values, still not computed, if the subclass can do that."""
        return None

    def without_values(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "Deferred | None":
        """Returns op(self, *args, **kwargs), still not computed, if the subclass can do that."""
        return None

    def value(self) -> Tensor:
        if self._value is None:
            # A view of an inference tensor cannot be one of a normal tensor.
            switches = self.is_inference() != torch.is_inference_mode_enabled()
            with torch.inference_mode(self.is_inference()) if switches else contextlib.nullcontext():
                self._value = self.compute()
        return self._value

    __torch_function__ = private.disabled_torch_function

    @classmethod
    @private.never_compiled  # a function that the user compiled may be given one
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        # Wrappers around a model walk its inputs and outputs with these, and want no values. DDP clones inside an
        # autograd.Function; anywhere else, a clone is meant as a snapshot.
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, Deferred) and first._value is None:
            if (lazy := first.without_values(op, args[1:], kwargs)) is not None:
                return lazy
            same_view = op is aten.view.default and first.shape == tuple(args[1])
            alias = same_view or op in (aten.detach.default, aten.alias.default)
            if (
                alias
                or op is aten._to_copy.default
                or (op is aten.clone.default and not private.forward_grad_is_enabled())
            ):
                lazy = first.converted(kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device, alias)
                if lazy is not None:
                    return lazy
        args, kwargs = private.pytree.tree_map_only(Deferred, Deferred.value, (args, kwargs))
        if isinstance(first, Deferred) and torch.Tag.inplace_view in op.tags:  # as squeeze_, which no alias may see
            first._value = op(args[0].detach(), *args[1:], **kwargs)
            with private.no_dispatch():
                return first.as_strided_(first._value.shape, first._value.stride())
        return op(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def computed(x: Any) -> Any:
    """Returns a deferred mask as a plain tensor, on which an operator is cheaper to call."""
    return x.value() if isinstance(x, Deferred) and not x.requires_grad else x


def _on_value(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.value(), name)(*args, **kwargs)


# These reach for memory without going through an operator.
for _name in ("numpy", "tolist", "data_ptr", "__repr__", "__deepcopy__", "__dlpack__"):
    setattr(Deferred, _name, _on_value(_name))
