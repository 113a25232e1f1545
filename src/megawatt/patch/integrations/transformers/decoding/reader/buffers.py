"""Guards the values of the few buffers that a network holds as numbers, or as tables made from them."""

import functools
from typing import Any

from megawatt.graph.guard import Guard
from megawatt.runtime.private import no_dispatch_modes, no_torch_functions


def guard_values(guard: Guard, module: Any, name: str) -> None:
    guard.add_reader(functools.partial(_values, module, name))


def _values(module: Any, name: str) -> str:
    with no_torch_functions(), no_dispatch_modes():
        return repr(getattr(module, name).tolist())
