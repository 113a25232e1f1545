"""A shallow copy of one module, without its hooks and without our patches."""

from collections import OrderedDict
from typing import Any

from torch import nn

from megawatt.patch.base import Patch, PatchRecord

_HOOK_STATE = tuple(name for name in vars(nn.Module()) if name.startswith(("_forward_", "_backward_")))


def bare_clone(module: nn.Module) -> Any:
    """Returns a module of the same class with the same attributes, which can be set without changing the original."""
    clone = object.__new__(type(module))
    own = vars(clone)
    own.update(item for item in vars(module).items() if not issubclass(type(item[1]), Patch | PatchRecord))
    own.pop("forward", None)
    own.update({name: OrderedDict() for name in _HOOK_STATE})
    own.update({name: own[name].copy() for name in ("_parameters", "_buffers", "_modules")})
    own["_non_persistent_buffers_set"] = set()
    return clone
