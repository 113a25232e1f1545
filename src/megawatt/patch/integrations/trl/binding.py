"""Binds the names of TRL's heads to our dispatchers, for as long as an optimized model exists.

TRL has no hook for its heads, and its trainers do not call the forward that we patch. So each name is bound as soon as
its module is loaded, by whoever imports it. Nothing here imports TRL.
"""

import importlib.abc
import sys
import threading
import weakref
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from megawatt.patch.integrations.trl.heads import DISPATCHERS, HeadDispatcher, HeadOwner

_lock = threading.RLock()  # a collection may release a lease while this thread holds it
_leases: dict[int, "weakref.ref[Lease]"] = {}


class Lease:
    """A model's claim on the dispatchers. A deep copy or an unpickled model gets one of its own."""

    def __init__(self, owner: HeadOwner) -> None:
        self.owner = owner
        self._acquire()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._acquire()

    def release(self) -> None:
        with _lock:
            _forget(id(self))
            # Not on a collection, which may interrupt an import's loop over this list.
            if not _leases and _watcher in sys.meta_path:
                sys.meta_path.remove(_watcher)

    def _acquire(self) -> None:
        key = id(self)
        with _lock:
            _leases[key] = weakref.ref(self, lambda _: _forget(key))
            if _watcher not in sys.meta_path:
                sys.meta_path.insert(0, _watcher)
            _bind()


def _owners() -> list[HeadOwner]:
    return [lease.owner for reference in list(_leases.values()) if (lease := reference()) is not None]


def _bind() -> None:
    with _lock:
        for module, kind in DISPATCHERS.items() if _leases else ():
            names = getattr(sys.modules.get(module), "__dict__", {})
            if kind.name in names and not isinstance(names[kind.name], HeadDispatcher):
                names[kind.name] = kind(names[kind.name], _owners)


def _forget(key: int) -> None:
    """Drops a lease, and with the last one unbinds each name that nobody has rebound since."""
    with _lock:
        _leases.pop(key, None)
        for module, kind in () if _leases else DISPATCHERS.items():
            names = getattr(sys.modules.get(module), "__dict__", {})
            if isinstance(names.get(kind.name), HeadDispatcher):
                names[kind.name] = names[kind.name].stock


class _ImportWatcher(importlib.abc.MetaPathFinder):
    """Finds nothing itself. It has the loader of one of TRL's two modules report when that module has run."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in DISPATCHERS or not _leases:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)) is not None:
                loader: Any = spec.loader and _BindingLoader(spec.loader)
                spec.loader = loader
                return spec
        return None


class _BindingLoader:
    """A module's own loader, which it gets back as it starts to run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _bind()


_watcher = _ImportWatcher()
