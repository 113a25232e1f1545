"""All that a recorded call may have read besides its arguments, and whether any of it has changed."""

import contextlib
import copy
import inspect
import itertools
import math
import operator
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from megawatt.engines.fusion.recorder import Unrecordable
from megawatt.patch.base import can_bypass

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_UNREAD = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
_LIBRARIES = ("torch", "diffusers", "peft", "megawatt", "builtins")  # whose globals are no settings of a model
_DEEPEST = 4  # of objects within a module's attribute
_FACTS = operator.attrgetter("dtype", "shape", "requires_grad", "is_cuda")


class Watch:
    """It compares by identity, in a few loops that Python runs in C, since a U-Net has 20,000 such things."""

    def __init__(self, root: nn.Module) -> None:
        self.modules = list(root.modules())
        self._hooks = [vars(module)[name] for module in self.modules[1:] for name in _HOOKS]
        self._containers: dict[int, Any] = {}
        self._globals: list[tuple[dict[str, Any], str]] = []
        self.tensors: dict[int, Tensor] = {}
        for module in self.modules:
            self._containers[id(vars(module))] = vars(module)
            for name, value in vars(module).items():
                if name not in _UNREAD:
                    self._follow(value, _DEEPEST)
        kinds = {kind for module in self.modules for kind in type(module).__mro__} - {nn.Module, object}
        for kind in kinds:
            self._follow_class(kind)
        self._views = [x.values() if isinstance(x, dict) else x for x in self._containers.values()]
        self._kinds = list(kinds)
        self._dense = [x for x in self.tensors.values() if type(x) in (Tensor, nn.Parameter) and not x.is_sparse]
        self._known, self._facts = self._read(), self._read_facts()

    def is_current(self) -> bool:
        now = self._read()
        if len(now) != len(self._known) or self._read_facts() != self._facts:
            return False
        return all(map(operator.is_, now, self._known)) or all(map(_is_same, now, self._known))

    def addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._dense))

    def why_unrecordable(self) -> str | None:
        if torch_module._has_any_global_hook() or not all(map(can_bypass, self.modules[1:])):
            return "a part is hooked or wrapped"
        if "_diffusers_hook" in vars(self.modules[0]):
            return "it is hooked"
        if any(module._compiled_call_impl or hasattr(type(module), "_opt_mod_attributes") for module in self.modules):
            return "a part is compiled"
        return None

    @contextlib.contextmanager
    def overlooking(self) -> Iterator[None]:
        """For marks of our own, which no forward reads."""
        was_current = self.is_current()
        yield
        if was_current:
            self._known = self._read()

    @contextlib.contextmanager
    def unchanging(self) -> Iterator[None]:
        """A call that changes what is watched, or draws from Python's generators, is undone and `Unrecordable`."""
        contents, values = [copy.copy(x) for x in self._containers.values()], self._read_globals()
        states = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            drew = random.getstate() != states[0] or repr(np.random.get_state()) != repr(states[1])
            if changed := not self.is_current():
                for container, content in zip(self._containers.values(), contents, strict=True):
                    _refill(container, content)
                for (names, name), value in zip(self._globals, values, strict=True):
                    names[name] = value
            random.setstate(states[0])
            np.random.set_state(states[1])
        if changed or drew:
            raise Unrecordable("its forward changes the module" if changed else "it draws random numbers in Python")

    def _read(self) -> list[Any]:
        forwards = (vars(kind).get("forward") for kind in self._kinds)
        views = *self._views, map(type, self.modules), forwards, self._read_globals()
        return list(itertools.chain.from_iterable(views))

    def _read_globals(self) -> list[Any]:
        return [names.get(name) for names, name in self._globals]

    def _read_facts(self) -> tuple[Any, ...]:
        hooked = any(self._hooks) or torch_module._has_any_global_hook()
        return hooked, list(map(_FACTS, self.tensors.values()))

    def _follow(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
        elif isinstance(value, nn.Module) or not depth or id(value) in self._containers:
            return
        elif isinstance(value, dict | list | set | deque | tuple):
            if not isinstance(value, tuple) and "Frozen" not in type(value).__name__:
                self._containers[id(value)] = value
            for item in value.values() if isinstance(value, dict) else value:
                self._follow(item, depth - 1)
        elif _has_settings(value):
            self._follow(vars(value), depth)

    def _follow_class(self, kind: type) -> None:
        """The globals and the closures that a user's methods name."""
        if kind.__module__.partition(".")[0] in _LIBRARIES:
            return
        for member in vars(kind).values():
            self._follow(member, _DEEPEST)
            if isinstance(member, types.FunctionType) and member.__name__ != "__init__":
                self._follow_function(inspect.unwrap(member))

    def _follow_function(self, function: Any) -> None:
        names = getattr(function, "__globals__", {})
        for name in function.__code__.co_names if names else ():
            if name in names and not any(name == known and names is where for where, known in self._globals):
                self._globals.append((names, name))
                self._follow(value := names[name], _DEEPEST)
                if isinstance(value, types.FunctionType) and value.__globals__ is names:
                    self._follow_function(value)
        for value in inspect.getclosurevars(function).nonlocals.values() if names else ():
            self._follow(value, _DEEPEST)


def _has_settings(value: Any) -> bool:
    """As a processor has, or the config of an adapter."""
    inert = isinstance(value, type | types.ModuleType | types.FunctionType | types.MethodType)
    return not inert and hasattr(value, "__dict__") and not type(value).__module__.startswith(("megawatt", "logging"))


def _is_same(now: Any, known: Any) -> bool:
    """A LoRA's scale is multiplied for a call, and divided again after it."""
    if now is known or type(now) is not type(known):
        return now is known
    return math.isclose(now, known, rel_tol=1e-12) if type(now) is float else type(now) in (int, str) and now == known


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(content)
