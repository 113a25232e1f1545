"""Faster `train` and `named_modules` for a model's list of layers, with the results and order of PyTorch's.

Trainer walks every module five times in each step, and adapters bring a model to thousands of them. Nothing is kept
between walks, and a module that overrides any part of a walk gets the call that PyTorch would make.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from megawatt.graph import monitor
from megawatt.graph.origin import is_library
from megawatt.patch.attached import AttachedPatch
from megawatt.patch.base import Patch
from megawatt.patch.integrations.transformers import stack

_METHODS = ("train", "named_modules")
_TRAIN_CALLS = ("train", "children", "named_children", "__setattr__")
_TRAIN_READS = frozenset({*_TRAIN_CALLS, "training", "_modules", "__getattribute__"})
_TORCH = {name: vars(nn.Module)[name] for name in (*_METHODS, *_TRAIN_CALLS)}


class WalksPatch(AttachedPatch):
    pattern = "walks"

    def remove(self) -> None:
        super().remove()
        for name in self._attached_names():
            del vars(self.module)[name]

    def _attach(self) -> None:
        for name, method in self._methods().items():
            vars(self.module).setdefault(name, method)

    def _methods(self) -> dict[str, Any]:
        return {"train": self.train, "named_modules": self.named_modules, "__getstate__": self._module_state}

    def _attached_names(self) -> list[str]:
        return [name for name, method in self._methods().items() if vars(self.module).get(name) == method]

    def _module_state(self) -> dict[str, Any]:
        """Leaves the methods out of the list's copies, since a shallow one would walk the original."""
        attached = self._attached_names()
        return {name: x for name, x in type(self.module).__getstate__(self.module).items() if name not in attached}

    def _applies(self) -> bool:
        return (
            not torch.compiler.is_compiling()
            and self.enabled
            and monitor.active_guard.value is None
            and type(self.module) is nn.ModuleList
            and all(getattr(nn.ModuleList, name) is function for name, function in _TORCH.items())
        )

    def train(self, mode: bool = True) -> Any:
        if not (self._applies() and isinstance(mode, bool) and _has_no_own_children(vars(self.module))):
            return type(self.module).train(self.module, mode)
        _train(vars(self.module), mode, {})
        return self.module

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        walk = _named_modules if self._applies() else type(self.module).named_modules
        return walk(self.module, memo, prefix, remove_duplicate)


def helpers_in(root: nn.Module) -> Iterator[Patch]:
    if all(map(is_library, _TORCH.values())):
        lists = (x for each in stack.stacks_in(root) for x in each.children() if type(x) is nn.ModuleList)
        yield from (WalksPatch(x) for x in dict.fromkeys(lists) if vars(x).keys().isdisjoint(_METHODS))


def _has_no_own_children(own: dict[str, Any]) -> bool:
    return "children" not in own and "named_children" not in own


def _train(own: dict[str, Any], mode: bool, inherits_train: dict[type, bool]) -> None:
    """Sets the mode in a module's `__dict__` and below, without nn.Module.__setattr__, which is most of the cost."""
    own["training"], seen = mode, set()
    for child in own["_modules"].values():
        if child is None or child in seen:
            continue
        seen.add(child)
        if (inherits := inherits_train.get(kind := type(child))) is None:
            bases = (base for base in kind.__mro__ if base is not nn.Module and base is not object)
            inherits = inherits_train[kind] = all(vars(base).keys().isdisjoint(_TRAIN_READS) for base in bases)
        if not inherits or "train" in (state := child.__dict__) or not _has_no_own_children(state):
            child.train(mode)
        elif state["_modules"]:
            _train(state, mode, inherits_train)
        else:
            state["training"] = mode


def _named_modules(
    root: nn.Module, memo: set[nn.Module] | None, prefix: str, remove_duplicate: bool
) -> Iterator[tuple[str, nn.Module]]:
    """Walks with a stack, where PyTorch passes each result up through one generator for each level."""
    memo, stock, lookup = set() if memo is None else memo, _TORCH["named_modules"], object.__getattribute__
    if root in memo:
        return
    if remove_duplicate:
        memo.add(root)
    yield prefix, root
    levels = [(prefix + "." if prefix else "", iter(root._modules.items()))]
    while levels:
        start, children = levels[-1]
        for name, child in children:
            if child is None:
                continue
            kind, own = type(child), child.__dict__  # vars() takes twice as long
            if kind.named_modules is not stock or kind.__getattribute__ is not lookup or "named_modules" in own:
                yield from child.named_modules(memo, start + name, remove_duplicate)
            elif child not in memo:
                if remove_duplicate:
                    memo.add(child)
                yield (path := start + name), child
                if grandchildren := child._modules:  # read after the yield, since the caller may have changed them
                    levels.append((path + ".", iter(grandchildren.items())))
                    break
        else:
            levels.pop()
