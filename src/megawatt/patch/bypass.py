"""Takes a model's patches out of a call in which each would only cost host time and fall back to stock code."""

import functools
import operator
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megawatt.patch import floor
from megawatt.patch.base import ForwardPatch, has_own_forward, patch_of, peek_record
from megawatt.patch.stock_scope import EVERYWHERE, stock_scope
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.modes import checkpointing, may_be_reentrant
from megawatt.runtime.threads import why_thread_unsafe

_BYPASSED_CALLS = 256  # after which the patches are tried again


class _Evidence(NamedTuple):
    sizes: list[int]  # no op of ours ran in a call of these sizes, so none would in a smaller one
    calls_left: int


class Bypass:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._recent = model, deque[torch.Size](maxlen=3)
        self._evidence: dict[Hashable, _Evidence] = {}

    def run(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim > 1 and not x.is_nested]
        if not (tensors and self._is_allowed and floor.is_on(tensors[0])):
            return forward(*args, **kwargs)
        if checkpointing() or may_be_reentrant(self._model.training):  # both of whose passes must take one path
            return forward(*args, **kwargs)
        # A mask grows with the KV cache, and says nothing of the size of a layer's input.
        tensors = [tensors[0], *(x for x in tensors[1:] if x.is_floating_point())]
        trains, shape = self._model.training and torch.is_grad_enabled(), tensors[0].shape
        key = trains, trains and shape in self._recent, floor.is_small_decode(shape), *(x.ndim for x in tensors)
        sizes = [n for x in tensors for n in (x.numel(), x.shape[1:].numel())]
        self._recent.append(shape)
        known = self._evidence.get(key)
        if known is not None and known.calls_left and all(map(operator.le, sizes, known.sizes)):
            self._evidence[key] = known._replace(calls_left=known.calls_left - 1)
            return self.without_patches(forward, args, kwargs)
        before = BackendLog.count()
        result = forward(*args, **kwargs)
        if BackendLog.count() == before:  # the first such call may be one whose shape the layers had yet to see
            self._evidence[key] = _Evidence(sizes, 0 if known is None else _BYPASSED_CALLS)
        elif known is not None and not known.calls_left:
            del self._evidence[key]
        return result

    def without_patches(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs the stock forward. The patches stay in place if another thread, as in a checkpoint, could need them."""
        found = self._patches if why_thread_unsafe() is None else ()
        slots = [(own, type(x).forward.__get__(x), patch) for x, own, patch in found if own.get("forward") is patch]
        for own, stock, _ in slots:
            own["forward"] = stock
        outer, stock_scope.value = stock_scope.value, EVERYWHERE
        try:
            return forward(*args, **kwargs)
        finally:
            stock_scope.value = outer
            for own, stock, patch in slots:
                if own.get("forward") is stock:
                    own["forward"] = patch
                    if not patch.enabled and peek_record(patch.module) is None:  # it was restored within the call
                        del own["forward"]

    @functools.cached_property
    def _is_allowed(self) -> bool:
        """Returns whether the model has no mixer's patch, which also keeps packed documents apart."""
        return not any(patch_of(part, "recurrent") for part in self._model.modules())

    @functools.cached_property
    def _patches(self) -> list[tuple[nn.Module, dict[str, Any], ForwardPatch]]:
        parts = [(x, vars(x), vars(x).get("forward")) for x in self._model.modules() if x is not self._model]
        return [
            (x, own, patch) for x, own, patch in parts if isinstance(patch, ForwardPatch) and not has_own_forward(x)
        ]

    def __reduce__(self) -> Any:
        return Bypass, (self._model,)
