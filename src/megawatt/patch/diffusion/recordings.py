"""What has been made of a module's recorded calls. It is all dropped when the module changes."""

import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from megawatt.engines.fusion.program import Program
from megawatt.engines.fusion.recorder import Unrecordable, record
from megawatt.engines.fusion.tidy import tidied
from megawatt.patch.diffusion.watch import Watch
from megawatt.runtime.backends import forcing
from megawatt.runtime.device import why_no_triton
from megawatt.runtime.remake import checkpointing

# A recording costs a few calls, so a caller who never repeats one must not pay that each time.
_MOST_CREDIT, _CALLS_FOR_ONE = 16, 16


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
        raise Unrecordable(f"an argument is a {kind.__name__}")


class Recordings:
    def __init__(self, module: nn.Module, most: int) -> None:
        self.module, self.most = module, most
        self.watch = Watch(module)
        self.made: dict[Hashable, Any] = {}  # the latest used last; a string is the reason that there is nothing
        self._credit = float(_MOST_CREDIT)

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Raises Unrecordable if there is nothing for this call."""
        self._credit = min(self._credit + 1 / _CALLS_FOR_ONE, _MOST_CREDIT)
        if not self.watch.is_current():
            self.made.clear()
            self.spend()
            self.watch = Watch(self.module)
        if (found := self.made.pop(key, None)) is None and (found := self.watch.why_unrecordable()) is None:
            self.spend()
            try:
                found = make()
            except Unrecordable as refusal:
                found = str(refusal)
        self.made[key] = found
        if len(self.made) > self.most:
            del self.made[next(iter(self.made))]
        if isinstance(found, str):
            raise Unrecordable(found)
        return found

    def spend(self) -> None:
        # A checkpoint's recomputation must take the path that its forward took.
        if self._credit < 1 and not checkpointing():
            raise Unrecordable("its shapes or its settings change too often")
        self._credit = max(self._credit - 1, 0)

    def record(self, call: Call, function: Callable[..., Sequence[Tensor]], keeps_layout: bool) -> Program:
        """`function` gets the call's arguments."""
        if call.tensors and call.tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise Unrecordable("it first came within a CUDA graph")
        # An argument may also be a part of the module, this time only.
        aliases = [x.view_as(x) for x in call.tensors]
        with self.watch.unchanging():
            program = record(
                lambda *given: function(*call.with_tensors(given)), aliases, self.watch.tensors, keeps_layout
            )
        return tidied(program)


def is_observed() -> bool:
    """By something that wants to see the module's own ops."""
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return transformed or torch._C._get_tracing_state() is not None


def _modes() -> Hashable:
    casts = (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda"))
    precisions = (torch._C._get_fp32_precision_getter("cuda", op) for op in ("matmul", "conv"))
    flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._get_deterministic_algorithms()
    return *flags, *casts, *precisions, forcing(), torch.get_default_dtype()
