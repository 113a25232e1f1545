"""The `weight` attribute of a packed layer, which PEFT and some models read."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megawatt.runtime import private

_OF_THE_SHAPE = frozenset({"shape", "size", "dim", "ndim", "numel", "requires_grad", "grad", "layout", "__len__"})
_OF_THE_SCALES = frozenset({
    "device", "dtype", "element_size", "is_cpu", "is_cuda", "is_floating_point", "is_meta", "is_nested", "itemsize",
    "data_ptr", "untyped_storage",  # by which callers tell weights apart
})  # fmt: skip
_WRITES = frozenset({"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"})


class PackedLayerWeight(Tensor):
    """The dense weight that stock code would find after its first forward. It holds no memory.

    An op that reads it gets a dense copy. One that writes into it, as merging an adapter does, first expands the layer.
    """

    patch: Any

    def __new__(cls, patch: Any, shape: Sequence[int], like: Tensor) -> "PackedLayerWeight":
        weight = private.wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        weight.patch = patch
        return weight

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedLayerWeight":
        return PackedLayerWeight(copy.deepcopy(self.patch, memo), self.shape, self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first, kwargs = function.__name__, args[0] if args else None, kwargs or {}
        name = function.__self__.__name__ if name == "__get__" else name
        if type(first) is cls:
            if name in ("data", "detach"):
                return first
            if name in _OF_THE_SHAPE:
                with private.no_subclass_functions():
                    return function(*args, **kwargs)
            if name in _OF_THE_SCALES:
                return function(first.patch.module.weight_scale)
            if name == "requires_grad_" and not (args[1] if args[1:] else kwargs.get("requires_grad", True)):
                return first
            if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
                args = first.patch.expand(), *args[1:]
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = private.pytree.tree_map_only(cls, lambda x: x.patch.dense_weight(), (args, kwargs or {}))
        return op(*args, **kwargs)
