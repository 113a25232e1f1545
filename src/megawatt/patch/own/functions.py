"""Swaps single PyTorch functions for ours while the user's code runs, where that code cannot be traced."""

import contextlib
import functools
import inspect
import types
from collections.abc import Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.compat.sdpa import scaled_dot_product_attention
from megawatt.nn.linear import is_worth_calling
from megawatt.nn.sdpa import why_sdpa_is_better
from megawatt.ops.norm.op import norm
from megawatt.ops.precision import matmul_dtype
from megawatt.patch.base import ForwardPatch, is_plain
from megawatt.patch.own.head import deferred_logits
from megawatt.patch.own.sizes import vocabulary_of
from megawatt.patch.stock_scope import current_checkpoint
from megawatt.runtime import private
from megawatt.runtime.device import why_no_triton
from megawatt.runtime.forcing import forcing
from megawatt.runtime.modes import OwnFunctionMode, checkpointing, may_be_reentrant

# The pattern that each belongs to.
_FUNCTIONS = {"scaled_dot_product_attention": "attention", "layer_norm": "norm", "rms_norm": "norm"}


class Swaps:
    """The functions to swap in one module's calls. A mode costs every op a few microseconds, so most have none."""

    def __init__(self, module: nn.Module, patterns: Container[str]) -> None:
        methods = (
            inspect.unwrap(x)
            for kind in type(module).__mro__[:-2]
            for x in vars(kind).values()
            if isinstance(x, types.FunctionType)
        )
        names = {name for method in methods if isinstance(method, types.FunctionType) for name in _names_in(method)}
        self._functions = {name for name, pattern in _FUNCTIONS.items() if name in names and pattern in patterns}
        # PyTorch's layers take another path under a mode.
        self._is_allowed = not any(isinstance(part, nn.TransformerEncoderLayer) for part in module.modules())
        self.patterns = patterns
        self._module, self._vocabulary = module, vocabulary_of(module) if "loss" in patterns else ()

    def active(self) -> contextlib.AbstractContextManager[Any]:
        trains = self._module.training and torch.is_grad_enabled()
        is_recomputed = checkpointing() or may_be_reentrant(self._module.training)
        vocabulary = self._vocabulary if trains and not is_recomputed else ()
        functions = self._functions if trains or self._is_allowed else ()
        return _Swapping(functions, vocabulary) if functions or vocabulary else contextlib.nullcontext()


class SwapsFunctions(ForwardPatch):
    """A patch that can run its module's own forward with the functions of its patterns swapped."""

    patterns: frozenset[str] = frozenset()
    _swaps: Swaps | None = None

    def stock_with_swaps(self, *args: Any, **kwargs: Any) -> Any:
        if self._swaps is None or self._swaps.patterns is not self.patterns:
            self._swaps = Swaps(self.module, self.patterns)
        with self._swaps.active():
            return self.stock(*args, **kwargs)


class FunctionsPatch(SwapsFunctions):
    """The patch for a model around a library's layers, which keep their own patches. It finds the head."""

    pattern = "own"
    forward = SwapsFunctions.stock_with_swaps

    def set_patterns(self, patterns: frozenset[str]) -> None:
        self.patterns = patterns


class _Swapping(OwnFunctionMode):
    def __init__(self, functions: Container[str], vocabulary: Container[int]) -> None:
        super().__init__()
        self._functions, self._vocabulary, self._checkpoint = functions, vocabulary, current_checkpoint()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and function in _SWAPS and args and self._may_swap(args, kwargs):
            name, swap = _SWAPS[function]
            result = None
            if name in self._functions:
                result = swap(*args, **kwargs)
            elif name == "linear":
                result = swap(self._vocabulary, *args, **kwargs)
            if result is not None:
                return result
        return function(*args, **kwargs)

    def _may_swap(self, args: Any, kwargs: Any) -> bool:
        """Returns False within a checkpoint that began later, whose recomputation will not come through here."""
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        are_plain = all(type(x) in (Tensor, nn.Parameter) and x.device == args[0].device for x in tensors)
        is_ours = is_plain(args[0]) and (why_no_triton(args[0]) is None or any(forcing()))
        return are_plain and is_ours and current_checkpoint() == self._checkpoint and not private.in_functorch()


def _attention(query: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    is_ours = query.ndim == 4 and why_sdpa_is_better(query, query.shape[-1]) is None
    return scaled_dot_product_attention(query, *args, **kwargs) if is_ours else None


def _norm(center: bool, x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: Any = None) -> Tensor | None:
    fits = all(each is None or (each.shape, each.dtype) == (x.shape[-1:], x.dtype) for each in (weight, bias))
    if not (
        fits and tuple(shape) == x.shape[-1:] and is_worth_calling("layer_norm" if center else "rms_norm", x, None)
    ):
        return None
    return norm(x, None, weight, bias, center=center, eps=torch.finfo(torch.float32).eps if eps is None else eps)[0]


def _head(vocabulary: Container[int], x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    fits = (
        weight.ndim == 2 and len(weight) in vocabulary and x.ndim > 1 and x.shape[-1] == weight.shape[1] < len(weight)
    )
    fits = fits and all(matmul_dtype(each) == matmul_dtype(x) for each in (weight, bias) if each is not None)
    return deferred_logits(x, weight, bias) if fits and (bias is None or bias.shape == weight.shape[:1]) else None


def _names_in(function: Any) -> set[str]:
    """Returns what a function names, and what the functions that it calls by a global name do."""
    callees = (function.__globals__.get(name) for name in function.__code__.co_names)
    codes = [function.__code__, *(each.__code__ for each in callees if isinstance(each, types.FunctionType))]
    return {name for code in codes for name in code.co_names}


_SWAPS: dict[Any, tuple[str, Any]] = {
    F.scaled_dot_product_attention: ("scaled_dot_product_attention", _attention),
    F.layer_norm: ("layer_norm", functools.partial(_norm, True)),
    F.rms_norm: ("rms_norm", functools.partial(_norm, False)),
    F.linear: ("linear", _head),
}
