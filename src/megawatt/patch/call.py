"""A call of a module, taken apart so that a recording of it can be found again."""

import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.engines.fusion.recorder import Unrecordable
from megawatt.patch.deferred import Deferred
from megawatt.runtime.backends import forcing
from megawatt.runtime.device import why_no_triton


class Call:
    """Arguments, as their distinct tensors and a key for all else that a recording depends on."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments, self._places = arguments, dict[int, int]()
        self.tensors: list[Tensor] = []
        self.key = self._frozen(arguments), _modes()

    @property
    def wants_kernels(self) -> bool:
        return bool(self.tensors) and (why_no_triton(self.tensors[0]) is None or any(forcing()))

    def with_tensors(self, tensors: Sequence[Tensor]) -> Any:
        """The arguments, in new containers."""

        def rebuilt(tree: Any) -> Any:
            if type(tree) in (tuple, list):
                return type(tree)(map(rebuilt, tree))
            if type(tree) is dict:
                return {name: rebuilt(item) for name, item in tree.items()}
            if (parts := _parts_of(tree)) is not None:
                return tree.__tensor_unflatten__(rebuilt(parts[0]), parts[1], tree.shape, None)
            return tensors[self._places[id(tree)]] if isinstance(tree, Tensor) else tree

        return rebuilt(self._arguments)

    def _frozen(self, tree: Any) -> Any:
        kind = type(tree)
        if kind is Tensor or kind is nn.Parameter:
            if tree.layout != torch.strided or tree.is_nested:
                raise Unrecordable("an argument is not a dense tensor")
            if (place := self._places.setdefault(id(tree), len(self.tensors))) == len(self.tensors):
                self.tensors.append(tree)
            return place, tree.shape, tree.stride(), tree.dtype, tree.device, tree.requires_grad
        if kind is tuple or kind is list or kind is dict:
            return kind, *map(self._frozen, tree.items() if kind is dict else tree)
        if tree is None or isinstance(tree, str | numbers.Number | torch.Size | torch.dtype | torch.device):
            return kind, tree
        if (parts := _parts_of(tree)) is not None:
            return kind, tree.shape, self._frozen(parts)
        raise Unrecordable(f"an argument is a {kind.__name__}")


def _modes() -> Hashable:
    casts = (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda"))
    precisions = (torch._C._get_fp32_precision_getter("cuda", op) for op in ("matmul", "conv"))
    flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._get_deterministic_algorithms()
    return *flags, *casts, *precisions, forcing(), torch.get_default_dtype()


def _parts_of(tree: Any) -> tuple[dict[str, Tensor], Hashable] | None:
    """Of a deferred tensor that can be made again from them."""
    if not isinstance(tree, Deferred) or not hasattr(tree, "__tensor_flatten__"):
        return None
    names, facts = tree.__tensor_flatten__()
    return {name: getattr(tree, name) for name in names}, facts
