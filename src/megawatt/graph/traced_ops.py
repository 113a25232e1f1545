"""Checks the ATen ops behind each traced function, and refuses those that a replay could not repeat."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from megawatt.graph.guard import Guard
from megawatt.graph.sizes import Sizes
from megawatt.runtime import private
from megawatt.runtime.replay import aten
from megawatt.runtime.replay.shortcuts import run_in_a_trace


class TracedOps(private.DispatchMode):
    """A dispatch mode that notes what the last function wrote, and whether it was random or needed the host."""

    def __init__(self, refuse: Callable[[str], NoReturn], guard: Guard, sizes: Sizes, takes_any_op: bool) -> None:
        super().__init__()
        self.refuse, self.guard, self.sizes, self.takes_any_op = refuse, guard, sizes, takes_any_op
        self.foreign, self._is_running = set[StorageWeakRef](), False

    def run(self, function: Any, args: Any, kwargs: Any) -> Any:
        self.written, self.is_random, self.needs_host, self._is_running = set[StorageWeakRef](), False, False, True
        try:
            return function(*args, **kwargs)
        except (RuntimeError, IndexError) as error:  # which the code may catch, and the real sizes may not cause
            self.refuse(f"its trace failed with {type(error).__name__}: {error}")
        finally:
            self._is_running = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, composite = kwargs or {}, private.DispatchKey.CompositeImplicitAutograd
        if self.guard.is_filling_a_cache:
            return op(*args, **kwargs)
        if not self._is_running or not (op.namespace in ("aten", "prim", "prims") or self.takes_any_op):
            self.refuse(f"it runs code of its own outside PyTorch's functions ({op.name()})")
        # In inference mode, ops that are made of others arrive whole.
        if torch.is_inference_mode_enabled() and private.has_kernel_for(op.name(), composite):
            with self:
                return private.decompose(op, *args, **kwargs)
        if aten.reads_values(op, args):
            self.refuse(f"it depends on the values in a tensor, through {aten.name_of(op)}")
        if not (written := aten.written_by(op, args, kwargs)).isdisjoint(self.foreign):
            self.refuse("it writes into an argument or a part of the module")
        result = run_in_a_trace(op, args, kwargs)
        if self.sizes.primes:
            self.sizes.check_op(op, args, result)
        self.written |= written
        self.is_random |= torch.Tag.nondeterministic_seeded in op.tags
        self.needs_host |= aten.needs_host(op, args, result)
        return result
